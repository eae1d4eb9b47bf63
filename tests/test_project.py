"""The manual's examples, the layout's one rule, and the package as strangers install it."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# A package may import from those on later lines, and from the modules at the top level.
LAYERS = [
    {"cli"},
    {"pipeline"},
    {"report"},
    {"methods"},
    {"training"},
    {"calibration"},
    {"deploy"},
    {"data", "models"},
    {"graph"},
    {"targets"},
    {"numerics"},
]


def test_imports_point_one_way():
    depth = {package: index for index, packages in enumerate(LAYERS) for package in packages}
    source, backwards = ROOT / "src" / "bittrue", []
    for path in source.rglob("*.py"):
        package = path.relative_to(source).parts[0]
        if package in ("__init__.py", "__main__.py"):
            continue
        own = len(LAYERS) if package.endswith(".py") else depth[package]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("bittrue."):
                other = node.module.split(".")[1]
                if other != package and depth.get(other, len(LAYERS) + 1) <= own:
                    backwards.append(f"{path.relative_to(source)} imports {node.module}")
    assert not backwards


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, f"{link}#{anchor}"


def make_photos(folder):
    noise = np.random.default_rng(0)
    for channel, name in enumerate(("daisy", "rose", "tulip")):
        (folder / name).mkdir(parents=True)
        for index in range(10):
            pixels = noise.integers(0, 96, (80, 96, 3), dtype=np.uint8)
            pixels[..., channel] += 150
            Image.fromarray(pixels).save(folder / name / f"{index}.jpg")


def run(command, folder, scripts=None):
    path = os.pathsep.join((scripts or sysconfig.get_path("scripts"), os.environ["PATH"]))
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


@pytest.mark.heavy
@pytest.mark.parametrize(
    "page", [page for page in PAGES if FENCE.search(page.read_text())], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path):
    """A page's commands run first, and then its Python as one program."""
    make_photos(tmp_path / "photos")
    blocks = FENCE.findall(page.read_text())
    for language, command in (("bash", ["bash", "-e"]), ("python", [sys.executable])):
        script = tmp_path / f"example.{language}"
        script.write_text("\n".join(code for kind, code in blocks if kind == language))
        run([*command, script], tmp_path)


@pytest.mark.heavy
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo_and_a_recipe(source, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env" / "bin" / "python"
    # Gigabytes of dependencies are borrowed. The checkout stays out of sight.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip, package = [sys.executable, "-m", "pip"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], tmp_path)
        (package,) = tmp_path.glob("*.whl")
    run([python, "-m", "pip", "install", "--no-deps", "--ignore-installed", package], tmp_path)
    assert (packages / "bittrue" / "py.typed").exists()

    scripts = str(python.parent)
    assert "Verified" in run(["bittrue", "demo"], tmp_path, scripts)
    make_photos(tmp_path / "photos")
    recipe = "train photos --recipe aimet-range-learning -a timm/test_resnet --pretrained none"
    small = "--image-size 32 --epochs 1 --out run"
    assert "Verified" in run(["bittrue", *recipe.split(), *small.split()], tmp_path, scripts)
    assert (tmp_path / "run" / "report.html").exists()
