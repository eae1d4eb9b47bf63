"""The stages that lead from the starting model to the one that gets exported."""

from dataclasses import replace

from torch import nn

from bittrue.graph.checkpoint import load
from bittrue.graph.model import QuantizedModel
from bittrue.graph.scheme import Scheme
from bittrue.pipeline.classes import require_better_than_chance
from bittrue.pipeline.head import fit_head, images_for_head
from bittrue.pipeline.job import Job
from bittrue.pipeline.methods import note_early_choice, plug_ins
from bittrue.pipeline.plan import Plan
from bittrue.pipeline.precision import calibrated
from bittrue.pipeline.start import is_synthetic
from bittrue.training.display import describe
from bittrue.training.distillation import teaching
from bittrue.training.scores import Score

FLOAT = Scheme(bits="float")
# A saved model's float weights teach only if they score at most this many points below it.
TEACHER_SLACK = 1.0


class Stages:
    """Fills `scores`, which are all of the scored split, as it goes."""

    def __init__(self, job: Job, plan: Plan, teacher: nn.Module | None) -> None:
        self.job, self.plan, self.start = job, plan, job.start
        self.recipe = plan.config.training
        self.module = job.cluster.place(job.start.module)
        self.teacher = teacher and job.cluster.place(teacher)
        self.scores: dict[str, Score] = {}

    def run(self, prepared: QuantizedModel) -> QuantizedModel:
        """`prepared` is the starting model, quantized; it serves unless its weights change."""
        if self.start.new_head:
            self._fit_head()
        elif self.start.trained and (self.plan.float_recipe or self.start.bits is None):
            self._check_kept_head(self._score("start", self.module))
        if self.start.bits is None:
            return self._train_float_only()
        self._reach_float()
        q = self._calibrate(prepared)
        self._score("calibrated", q)
        if self.recipe.epochs:
            self._train_quantized(q)
        return q

    def _fit_head(self) -> None:
        job, head = self.job, self.start.new_head
        # A resumed float stage brings its own weights.
        if head is None or job.cluster.sees(job.folder.state_file("float")):
            return
        job.display.say(f"Fitting a new head for {self.start.outputs} classes.")
        batches = job.sample(images_for_head(self.start.outputs), "head")
        fit_head(self.module, head, batches, job.cluster)

    def _train_float_only(self) -> QuantizedModel:
        job, scheme = self.job, self.start.scheme

        def write(model: nn.Module, epoch: int | None, is_best: bool) -> None:
            job.folder.save_progress(self.start.prepare(model, scheme), epoch, is_best)

        known = self.scores.get("start")
        if self.recipe.epochs:
            start = self._if_same_images(known)
            outcome = job.train("float", self.module, self.recipe, start=start, write_model=write)
            known = self._if_same_images(outcome.best)
        self._take_as_reference(known)
        if self.recipe.epochs and "float" in self.scores:
            self.scores["trained"] = self.scores["float"]
        return self.start.prepare(self.module, scheme)

    def _reach_float(self) -> None:
        """Trains the float model if it needs it, and scores it."""
        job, known = self.job, None
        if recipe := self.plan.float_recipe:
            if not self.start.trained:
                job.display.say("The model has no trained weights, so it first trains in float.")
            start = self._if_same_images(self.scores.get("start"))
            known = self._if_same_images(job.train("float", self.module, recipe, start=start).best)
        if self.plan.from_scratch:
            return
        self._take_as_reference(known)
        if not self.start.new_head and not self.plan.float_recipe:
            self._check_kept_head(self.scores.get("float"))

    def _take_as_reference(self, known: Score | None) -> None:
        """Scores the float model, whose answers all later ones are compared with."""
        job = self.job
        has_answers = known is not None and known.answers is not None
        if score := self._score("float", self.module, known if has_answers else None):
            self.scores["float"] = replace(score, agreement=100.0)
            job.scoring.reference = score.answers
        val = self.start.splits.val
        if job.validation and job.validation is not job.scoring and val and not val.classes:
            job.validation.reference = job.validation(self.module).answers

    def _check_kept_head(self, score: Score | None) -> None:
        config = self.plan.config
        if score and config.run.head == "auto" and not (config.run.from_ or is_synthetic(config)):
            require_better_than_chance(score, self.start.outputs)

    def _calibrate(self, q: QuantizedModel) -> QuantizedModel:
        job = self.job
        if job.cluster.sees(job.folder.calibrated):
            return job.cluster.place(load(job.folder.calibrated))
        if self.plan.float_recipe or self.start.new_head:
            q = self.start.prepare(self.module, self.start.scheme)
            job.folder.save(self.start.prepare(q, FLOAT), "float")
        job.cluster.place(q)
        if q is not self.start.saved:
            q = calibrated(job, q, self.module)
        job.folder.save(q, job.folder.calibrated.stem)
        return q

    def _train_quantized(self, q: QuantizedModel) -> None:
        job, recipe, methods = self.job, self.recipe, []
        if recipe.distillation and (self.teacher or self._float_can_teach()):
            teacher = self.teacher or self.start.prepare(self.module, FLOAT).float_copy()
            methods = teaching(q, teacher, recipe)
        at_start = self.scores.get("calibrated")
        outcome = job.train(
            "quantized",
            q,
            recipe,
            start=self._if_same_images(at_start),
            methods=[*methods, *plug_ins(job.config.methods, q)],
            write_model=job.folder.save_progress,
        )
        note_early_choice(job, q, outcome)
        if outcome.best_epoch == 0:
            job.note("No epoch beat the calibrated start, so that is the model that is kept.")
        if known := at_start if outcome.best_epoch == 0 else self._if_same_images(outcome.best):
            self.scores["trained"] = known

    def _float_can_teach(self) -> bool:
        """Weights that were trained at low bits can be poor with their quantizers off."""
        if not self.start.saved or "float" not in self.scores:
            return True
        in_float, quantized = self.scores["float"].top1, self.scores["calibrated"].top1
        if in_float is None or quantized is None or in_float >= quantized - TEACHER_SLACK:
            return True
        if self.recipe.distillation == 1:
            return True
        self.job.note("The saved model is better than its float copy, so distillation is off.")
        return False

    def _score(self, name: str, model: nn.Module, known: Score | None = None) -> Score | None:
        if self.recipe.training_only:
            return None
        self.scores[name] = score = known or self.job.scoring(model)
        self.job.display.say(f"{name}  {describe(score.figures()) or f'{score.images} images'}")
        return score

    def _if_same_images(self, score: Score | None) -> Score | None:
        """Carries a score between validation and the summary, where both use the same images."""
        return score if self.job.validation is self.job.scoring else None
