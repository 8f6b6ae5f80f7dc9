"""All of the clean-up passes at once."""

from __future__ import annotations

from collections import Counter
from typing import ClassVar

import attrs

from anfopt.ir import FuncGraphManager, Weight
from anfopt.passbase import Pass, PassContext, register_pass
from anfopt.pattern import Rule, rewrite

from ..eliminate_concat_split import EliminateConcatSplit
from ..fold_conv import FoldConv
from ..rewriting import RewritePass, StrategyEditor
from .constants import MAX_BYTES, FoldConstants
from .dead_code import RemoveDeadCode
from .declarations import ApplyDeclarations
from .duplicates import MergeCommon, MergeWeights, merge_weights
from .identities import RemoveIdentities
from .layouts import MergeLayouts
from .shape_folding import FoldShapes


@register_pass
@attrs.frozen
class Cleanup(Pass):
    """Run every fold, merge and remove pass together, until none finds anything to do."""

    name: ClassVar[str] = "cleanup"
    reads_weights: ClassVar[bool] = True

    max_bytes: int = attrs.field(default=MAX_BYTES, validator=attrs.validators.ge(0))
    """The limit of `fold_constants`."""

    def run(self, manager: FuncGraphManager, context: PassContext) -> bool:
        members: list[RewritePass] = [
            RemoveDeadCode(),
            ApplyDeclarations(),
            RemoveIdentities(),
            FoldConstants(self.max_bytes),
            FoldShapes(),
            MergeLayouts(),
            FoldConv(),
            MergeCommon(),
        ]
        owners = {each: member for member in members for each in member.rules(context)}
        counts: Counter[Rule] = Counter()
        merged: list[Weight] = []
        changed = False
        while True:
            editor = StrategyEditor(manager, context.strategy)
            counts += rewrite(editor, list(owners))
            # Weights are merged late: a shared one cannot take in a BatchNorm.
            merged += (found := merge_weights(editor))
            if not (EliminateConcatSplit().run(manager, context) or found):
                break
            changed = True
        for member in members:
            own = Counter({each: n for each, n in counts.items() if owners[each] is member})
            member.summarize(manager, context, own)
        return MergeWeights().summarize(manager, context, merged) or changed or bool(counts)
