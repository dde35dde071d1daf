"""Distillation's data is rows with answers, or only prompts if every step samples. The teacher is checked with it."""

from packtrain.data.sources import Source
from packtrain.distributed.mesh import MeshShape
from packtrain.engine.model_choice import open_model
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import check_same_tokens, spec_of
from packtrain.errors import UsageError
from packtrain.methods.data import MethodData
from packtrain.methods.distill.options import DistillOptions
from packtrain.methods.distill.teacher import is_own_base, is_same_base, teacher_options
from packtrain.methods.sampled import PromptData, SampledData
from packtrain.models.hf.spec import ModelSpec
from packtrain.ops import backend
from packtrain.planner.task import FrozenTask


class Answers(MethodData):
    options: DistillOptions

    def check_format(self, source: Source) -> None:
        source.require(f"distill --lmbda {self.options.lmbda:g}", "answers")

    def check_model(self, student: Policy) -> None:
        self.teacher_source = open_model(self.options.teacher_model, teacher_options(self.options))
        check_same_tokens(student, self.teacher_source, "--teacher-model", both_ways=True)
        if student.pretrained.adapter is None and is_same_base(self.teacher_source, student.pretrained, self.options):
            raise UsageError("The teacher is the student itself, so it has nothing to teach. Change --teacher-model.")
        if self.options.teacher_fp8:
            self.teacher_source.capabilities().require("fp8", "--teacher-fp8", self.teacher_source.name)
            if not backend.has_fp8(student.device):
                raise UsageError("--teacher-fp8 needs an Ada or Hopper GPU. Leave it out.")

    def frozen_models(self, trained: ModelSpec, mesh: MeshShape) -> tuple[FrozenTask, ...]:
        options = teacher_options(self.options)
        spec = spec_of(self.options.teacher_model, options)
        teacher = FrozenTask.of("teacher", spec, options, is_held=not is_own_base(spec, trained, self.options, mesh))
        return teacher, *super().frozen_models(trained, mesh)


class Prompts(PromptData, Answers):
    pass


class AnswersAndPrompts(SampledData, Answers):
    """A row's prompt is all that comes before its last answer, so the whole row bounds it for the planner."""

    def check_format(self, source: Source) -> None:
        super().check_format(source)
        if source.format.prompt == "text" and not source.format.with_turns:
            raise UsageError(
                f"{source.name} holds {source.format.name}, with no prompt to sample from. Give --lmbda 0."
            )
