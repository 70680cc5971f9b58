"""`guided` and `grid` on the demo's study, on real vLLM: `guided_and_grid [HOME]`.

Neither has the demo's limit on time: the guided study is the demo, which goes on if that limit stopped it.
"""

import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.harness import verdict
from tests.support import Workspace
from tuner.study.wording import config_label


def compare(home):
    workspace, path = Workspace(home, hub=True), home / "demo" / "demo.yaml"
    workspace.env["SPECTUNE_HOME"] = str(home)
    if not path.exists():
        workspace.run("demo", status=(0, 3))
    study = yaml.safe_load(path.read_text()) | {"budget": {}}
    path.write_text(yaml.safe_dump(study))
    (home / "grid.yaml").write_text(yaml.safe_dump(study | {"name": "grid", "strategy": "grid"}))
    guided, grid = (workspace.json("run", each, status=(0, 3)) for each in (path, "grid.yaml"))
    for name, result in (("guided", guided), ("grid", grid)):
        minutes = sum(trial["duration_s"] for trial in result["trials"]) / 60
        print(f"{name}: {result['starts']} starts, {minutes:.1f} minutes. {result['summary']}")
    # The grid measured both choices on the same requests.
    gains = {
        config_label(each["speculative_config"]): each["gain"] for each in reversed(grid["trials"]) if each["gain"]
    }
    ours, theirs = (gains.get(config_label(result["speculative_config"])) for result in (guided, grid))
    near = ours == theirs or (ours and theirs and ours["ratio"] >= theirs["low"])
    print(
        f"the grid's gain for each choice: {ours}, {theirs}: {verdict(guided['verdict'] == grid['verdict'] and near)}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(sys.argv[1] if sys.argv[1:] else folder).absolute())
