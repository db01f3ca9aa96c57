"""`dashboard`: a saved W&B workspace for a project's runs and sweeps."""

import re

from hydraspeed.errors import ConfigError
from hydraspeed.report import workspace
from hydraspeed.tracking.terminal import say

_TIMEOUT_S = 20


def dashboard(project: str, entity: str | None, dry_run: bool) -> None:
    if not re.fullmatch(r"[^/\\#?%:]{1,128}", project):
        raise ConfigError(f"--project: {project!r} must have 1 to 128 characters, and none of / \\ # ? % :")
    # A dry run builds it too, so that it fails wherever the real one would before it connects.
    view = workspace.build(project, entity or "")
    if dry_run:
        say(f"Workspace '{workspace.NAME}' for {entity or 'YOUR_ENTITY'}/{project}, not saved:")
        say(workspace.outline())
        return
    import wandb

    try:
        wandb.setup(wandb.Settings(silent=True, mode="online"))
        if not wandb.login(prompt=False, verify=False):
            raise ConfigError(
                "You are not logged in to W&B. Run `wandb login` or set WANDB_API_KEY. "
                "With --dry-run, the workspace is printed without a login."
            )
        view.entity = entity or wandb.Api(timeout=_TIMEOUT_S).default_entity
        if not view.entity:
            raise ConfigError("Your W&B account has no default entity. Name one with --entity.")
        view.save()
    except ConfigError:
        raise
    except Exception as error:  # The two libraries' errors share no narrower class.
        raise ConfigError(f"W&B did not save the workspace in the project {project}: {error}") from None
    say(f"Saved the workspace: {view.url}")
