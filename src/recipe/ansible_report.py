"""An Ansible callback that writes what happened to report.json beside itself."""

import json
import os
from typing import Any, Dict, List

from ansible.plugins.callback import CallbackBase


class CallbackModule(CallbackBase):  # type: ignore
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "aggregate"
    CALLBACK_NAME = "benchyard"

    def __init__(self) -> None:
        super().__init__()
        self.plays: List[Dict[str, Any]] = []
        self.failure: Any = None

    def v2_playbook_on_play_start(self, play: Any) -> None:
        hosts = play.hosts if isinstance(play.hosts, list) else [play.hosts]
        self.plays.append({"hosts": ",".join(map(str, hosts)), "matched": True})

    def v2_playbook_on_no_hosts_matched(self) -> None:
        self.plays[-1]["matched"] = False

    def v2_runner_on_failed(self, result: Any, ignore_errors: bool = False) -> None:
        if ignore_errors:
            return
        whole, task = result._result, result._task
        items = [item for item in whole.get("results", []) if isinstance(item, dict)]
        parts = [item for item in items if item.get("failed")] + [whole]
        keys = ("stdout", "module_stdout", "stderr", "module_stderr", "msg", "censored")
        output = "\n".join(str(part[key]) for part in parts for key in keys if part.get(key))
        self.failure = {"task": task.get_name(), "place": task.get_path(), "output": output}

    v2_runner_on_unreachable = v2_runner_on_failed

    def v2_playbook_on_stats(self, stats: Any) -> None:
        changed = any(stats.changed.values())
        report = {"changed": changed, "plays": self.plays, "failure": self.failure}
        with open(os.path.join(os.path.dirname(__file__), "report.json"), "w") as file:
            json.dump(report, file)
