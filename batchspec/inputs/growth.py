"""Plans an input that may have gained files, so that an earlier plan's rows keep their numbers.

A plan's files are read in the plan's order, whatever their names. So the old files stay in front,
in their old order, and the new ones follow.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from batchspec.core.errors import BatchspecError
from batchspec.inputs.part_order import part_groups
from batchspec.inputs.plan import PLAN_VERSION, InputFile, InputPlan


class AnotherInput(BatchspecError):
    """The input no longer holds an earlier plan's rows. The text says what differs."""


def current_names(then: Mapping[str, Hashable], now: Mapping[str, Hashable]) -> list[str]:
    """Finds what each old file is called now. Both arguments map a name to the file's content."""
    spare = defaultdict(list)
    for name, content in reversed(list(now.items())):
        if then.get(name) != content:
            spare[content].append(name)
    names = []
    for name, content in then.items():
        if now.get(name) == content:
            names.append(name)
        elif spare[content]:
            names.append(spare[content].pop())
        else:
            raise AnotherInput(
                f"the content of {name} differs" if name in now else f"its file {name} is gone"
            )
    return names


def unchanged(earlier: InputPlan, plan: InputPlan) -> InputPlan:
    """Returns `plan`, or raises AnotherInput if its rows are not exactly those of `earlier`."""
    if difference := earlier.difference(plan):
        raise AnotherInput(difference)
    return plan


def continued(earlier: InputPlan, fresh: InputPlan) -> InputPlan:
    """Turns `fresh`, a new plan whose first files are those of `earlier`, into its continuation."""
    before, files = earlier.files or (), fresh.files or ()
    if earlier.version < PLAN_VERSION:  # The old files are still read as their release read them.
        old = [replace(was, name=now.name) for was, now in zip(before, files, strict=False)]
    else:
        old = [replace(now, wave=was.wave) for was, now in zip(before, files, strict=False)]
    new = files[len(before) :]
    if earlier.of_parts:
        wave = max(file.wave or 0 for file in before) + 1
        new = tuple(replace(file, wave=wave) for file in new)
    else:
        new = tuple(replace(file, row_bounds=None) for file in new)

    # New files may add columns and widen types, but otherwise nothing may differ.
    front = replace(earlier, files=tuple(old), schema=earlier.schema if new else fresh.schema)
    unchanged(earlier, front)
    require_columns(earlier, fresh)
    if earlier.of_parts and _numbering(before) != _numbering(tuple(old)):
        raise AnotherInput("its jobs' folders were renamed, and now sort in another order")
    return replace(fresh, files=(*old, *new), version=earlier.version)


def require_columns(earlier: InputPlan, plan: InputPlan) -> None:
    if lost := set(earlier.schema.names) - set(plan.schema.names):
        raise AnotherInput(f"its column {min(lost)} is gone")


def _numbering(files: tuple[InputFile, ...]) -> list[set[str]]:
    return [{file.fingerprint for file in group.files} for group in part_groups(files)]
