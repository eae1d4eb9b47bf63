import pytest

from bittrue.data.splits import open_data, open_for_evaluation
from bittrue.errors import InputError


@pytest.fixture
def table(tmp_path, make_classes):
    make_classes(tmp_path, a=3)

    def table(text: str, encoding: str = "utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return table


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/000.jpg,rosé\na/001.jpg,tulip\n",
        "a/000.jpg,rosé\na/001.jpg,tulip",
        "\ufeffFile Name;Class\r\n\r\na\\000.jpg;rosé\r\n;\r\na\\001.jpg;tulip\r\n",
        'My photos, 2024\n\nid, LABEL, image\n1, "rosé", a/000.jpg \n2, tulip, a/001.jpg\n',
        "sep=;\nBild;Sorte;;\na/000.jpg;rosé;;\nBild;Sorte;;\na/001.jpg;tulip;;\n",
        "label\tpath\tnote\nrosé\ta/000.jpg\tred, wet, old\ntulip\ta/001.jpg\n",
    ],
)
def test_tables_as_people_save_them(table, labelled, text):
    images = open_for_evaluation(table(text))
    assert labelled(images) == {"a/000.jpg": "rosé", "a/001.jpg": "tulip"}
    assert images.picture(0).shape == (40, 48, 3)


def test_a_likely_typing_slip_is_pointed_out(table, caplog):
    assert open_for_evaluation(table("a/000.jpg,rose\na/001.jpg,Rose")).classes == ["Rose", "rose"]
    assert "only in letter case" in caplog.text


def test_numbered_classes_and_a_split_column(table):
    rows = "path,label,split\na/000.jpg,10,train\na/001.jpg,2,Train\na/002.jpg,10.0,valid"
    data = open_data(table(rows))
    assert data.train.classes == data.val.classes == ["2", "10"]
    assert (list(data.train.labels), list(data.val.labels)) == ([1, 0], [1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n", "names no images"),
        ("path,label\na/000.jpg,x\n\na/001.jpg,\n", "line 4: the label is missing"),
        ("a/000.jpg,x\nb/001.jpg,y\n", "line 2: there is no file 'b/001.jpg'"),
        ("a/000.jpg,1\na/001.jpg,NaN\n", "line 2: the label is missing"),
        ("a/000.jpg,n/a\na/001.jpg,2.0\n", "line 1: the label is missing"),
        ("a/000.jpg,x\na/001.jpg,#DIV/0!\n", "line 2: the label is missing"),
        ("a/000.jpg,x\na/001.jpg,#N/A\n", "line 2: the label is missing"),
        ("a/000,x\na/001.jpg,y\n", "line 1: there is no file 'a/000'"),
        ("path,label\na/000,x\na/001.jpg,y\n", "line 2: there is no file 'a/000'"),
        ("path,label\na/000,x\na/001,y\n", "no path in it has an ending"),
        ("a/000.jpg,x,y\n", "several columns"),
        ("path,label,split\na/000.jpg,x,trian\n", "Did you mean train"),
        ("path,label,split\na/000.jpg,x,train\na/001.jpg,y,val\n", "The class 'y'"),
        ("a/000.jpg,rosé\n", "CSV UTF-8"),
    ],
)
def test_doubtful_tables_are_refused(table, text, message):
    with pytest.raises(InputError, match=message):
        open_data(table(text, "cp1252"))


@pytest.mark.parametrize(
    ("header", "train", "val"),
    [
        ("path,label,usage", "Train", "val"),
        ("", "train", "valid"),
        ("f,kind,is_valid", False, True),
    ],
)
def test_a_split_column_under_any_header(table, header, train, val):
    data = open_data(table(f"{header}\na/000.jpg,x,{val}\na/001.jpg,x,{train}\na/002.jpg,x,{val}"))
    assert (len(data.train), len(data.val), data.train.name(0)) == (1, 2, "a/001.jpg")


def test_classes_may_be_called_like_gaps_and_splits(table):
    images = open_for_evaluation(table("a/000.jpg,none\na/001.jpg,train\na/002.jpg,train"))
    assert images.classes == ["none", "train"]
