"""The teacher: a second model that each rank holds whole, or the student's own base with the adapter off."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from packtrain.batch import Batch, Example
from packtrain.config.engine import EngineOptions
from packtrain.distributed.mesh import MeshShape, Ranks
from packtrain.engine.adapter_switch import AdapterSwitch
from packtrain.engine.policy import Policy
from packtrain.engine.second_model import frozen_options
from packtrain.errors import UsageError
from packtrain.methods.distill.options import DistillOptions
from packtrain.models.hf.pretrained import Pretrained
from packtrain.models.hf.spec import ModelSpec
from packtrain.ops.divergence import Teacher

logger = logging.getLogger(__name__)


def teacher_options(options: DistillOptions) -> EngineOptions:
    return frozen_options(options, load_in_4bit=options.teacher_load_in_4bit, fp8=options.teacher_fp8)


def is_same_base(teacher: ModelSpec, student: ModelSpec, options: DistillOptions) -> bool:
    """Whether the teacher is exactly the student without any adapter."""
    theirs = teacher_options(options)
    is_rounded_alike = (teacher.is_four_bit(theirs), theirs.fp8) == (student.is_four_bit(options), options.fp8)
    return teacher.adapter is None and Path(teacher.base).resolve() == Path(student.base).resolve() and is_rounded_alike


def is_own_base(teacher: ModelSpec, student: ModelSpec, options: DistillOptions, mesh: MeshShape) -> bool:
    """Whether turning the student's adapter off gives the teacher."""
    can_turn_off = student.adapter is not None and not student.adapter.whole and mesh.keeps_model_whole
    return can_turn_off and is_same_base(teacher, student, options)


class TeacherPass:
    """Runs the teacher on each of the student's micro-batches, just before the student does."""

    def __init__(self, source: Pretrained, student: Policy, options: DistillOptions) -> None:
        self._beta = options.beta
        self._switch = None
        if is_own_base(source, student.pretrained, options, student.ranks.mesh):
            logger.info("The teacher is the student's own base, so it runs with the adapter off.")
            self._policy, self._switch = student, AdapterSwitch(student)
        else:
            self._policy = Policy(source, teacher_options(options), Ranks(device=student.device))
        self._model = self._policy.model
        for policy in (student, self._policy):
            if not policy.model.capabilities.fused_head:
                raise UsageError(
                    f"{policy.pretrained.name} changes its logits in a way that distill lacks. Choose another."
                )

    def fitted(self, example: Example) -> Example:
        return example if self._model.can_share(example) else example.flattened()

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Batch:
        model = self._model
        # A student with more rows of padding may sample one.
        known = replace(batch, tokens=batch.tokens.clamp(max=model.vocabulary - 1))
        with self._switch.off() if self._switch else nullcontext():
            hidden, logits = model.unevaluated_logits(known)
            if self._switch and logits.weight in model.trained_rows:  # which are about to be the student's again
                logits = replace(logits, weight=logits.weight.clone())
        return replace(batch, teacher=Teacher(hidden, logits, self._beta))
