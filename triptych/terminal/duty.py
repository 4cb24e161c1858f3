"""`triptych duty`."""

from typing import Annotated
from urllib.parse import quote

import typer

from common.api.fleet import NodeDescription
from common.scheduling.duty import DutyChoice
from triptych.client import TriptychError
from triptych.options import fail
from triptych.terminal.remote import DEFAULT_URL, AdminKey, Remote, Url, printable


def duty(
    worker: Annotated[str, typer.Argument(help="Its id, as `triptych status` shows it.")],
    choice: Annotated[DutyChoice, typer.Argument(metavar="|".join(DutyChoice), help="auto lets the fleet choose.")],
    url: Url = DEFAULT_URL,
    api_key: AdminKey = None,
) -> None:
    """Pin a worker's duty, or release it. Requests in progress go on where they are."""
    try:
        path = f"/v1/fleet/nodes/{quote(worker, safe='')}"
        with Remote(url, api_key).request("POST", path, json={"duty": choice}) as response:
            node = NodeDescription.model_validate_json(response.read())
    except TriptychError as error:
        fail(printable(error.message))
    typer.echo(f"{node.id} is pinned to {node.duty}" if node.pinned else f"the fleet chooses the duty of {node.id}")
