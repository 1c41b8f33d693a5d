"""`cachectl push`."""

from cachectl.api import Store
from cachectl.cli.options import DryRun, InState, Json, Names, OnConflict, Url, Yes
from cachectl.cli.plans import finish
from cachectl.reports import terminal
from cachectl.select import Selector


def push(
    store: Store,
    selector: Selector,
    url: Url = None,
    names: Names = None,
    state: InState = "live",
    on_conflict: OnConflict = "faster",
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Upload the entries that a remote lacks.

    Any number of machines can push at once. The first push creates the remote.

    \b
    Examples:
      cachectl push
      cachectl push /shared/kernels
      cachectl push s3://bucket/kernels --used-by last
    """
    plan = store.push(url, selector, state=state, on_conflict=on_conflict, dry_run=dry_run)
    if not as_json:
        terminal.say(f"To {plan.detail}")
    finish(plan, as_json)
