"""Checkpoints of a whole run: the replay buffer together with everything else."""

import json
import shutil
import sys
from pathlib import Path

import orbax.checkpoint as ocp

import jaxreplay as jxr


class Checkpoints:
    """One folder per epoch. Its log is written last, and marks it as complete."""

    def __init__(self, folder, buffer, example, settings):
        self.folder, self.buffer, self.example = Path(folder).absolute(), buffer, example
        self.settings = settings

    def save(self, run, log):
        folder = self.folder / f"epoch-{len(log):06}"
        jxr.save(folder / "replay", self.buffer, run.replay)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / "agent", run._replace(replay=None), force=True)
        (folder / "log.tmp").write_text(json.dumps({"settings": self.settings, "log": log}))
        (folder / "log.tmp").replace(folder / "log.json")
        for older in self.folder.glob("epoch-" + "[0-9]" * 6):
            if older < folder:
                shutil.rmtree(older)

    def resume(self, run):
        """The newest complete run and its log, or else the given run and an empty log."""
        newest = max(self.folder.glob("epoch-*/log.json"), default=None)
        if newest is None:
            return run, []
        saved = json.loads(newest.read_text())
        if saved["settings"] != self.settings:
            sys.exit(
                f"{self.folder} holds a run with {saved['settings']}, not {self.settings}. "
                "Repeat those flags, or choose another folder."
            )
        with ocp.StandardCheckpointer() as checkpointer:
            run = checkpointer.restore(newest.parent / "agent", run._replace(replay=None))
        replay = jxr.load(newest.parent / "replay", self.buffer, self.example)
        print(f"resuming after epoch {len(saved['log'])}")
        return run._replace(replay=replay), saved["log"]
