"""Hub ids and revisions, against a local server that speaks the hub's protocol."""

import errno
import hashlib
import http.server
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.parse

import pytest
import safetensors.numpy

import convert
from convert import sources, torch_file, weights
from interventions import InputError
from tests.decoders import write_checkpoint
from tests.support import DATA

REQUEST = re.compile(
    r"(/api/models)?/(?P<repo>lab/\w+)(/(?P<kind>revision|tree|resolve)/(?P<revision>[^/?]+))?"
    r"(/(?P<file>[^?]+))?"
)
LOAD = """
import sys
sys.modules["torch"] = None
import convert, interventions
for source in sys.argv[1:]:
    try:
        model = convert.load(source)
        print(convert.weights.digest(model), convert.sources.commit(source))
    except interventions.InputError as error:
        print(error)
"""


def commit_of(folder):
    return hashlib.sha1(str(folder).encode()).hexdigest()


def loaded(folder):
    return f"{weights.digest(convert.load(folder))} {commit_of(folder)}"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.repos[repo][branch]`, a folder. lab/gated is gated, and lab/busy moves on."""

    def do_GET(self):
        request = REQUEST.match(self.path)
        if not request or not (branches := self.server.repos.get(request["repo"])):
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        revisions = branches | {commit_of(folder): folder for folder in branches.values()}
        if not (folder := revisions.get(urllib.parse.unquote(request["revision"] or "main"))):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if request["repo"] == "lab/busy":
            branches["main"] = branches["next"]
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        if request["kind"] == "tree":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            return self.reply(200, json.dumps(tree).encode(), {})
        if request["kind"] != "resolve":
            info = {"id": request["repo"], "sha": commit_of(folder)}
            info["siblings"] = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps(info).encode(), {})
        if request["repo"] == "lab/gated":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        self.server.asked.add((request["repo"], request["file"]))
        body = files[request["file"]]
        headers = {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit_of(folder)}
        return self.reply(200, body, headers)

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))


def run_against(server, home, script, *arguments):
    own = {
        k: v for k, v in os.environ.items() if not k.startswith("HF_") and "proxy" not in k.lower()
    }
    own |= {"HF_HOME": str(home), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, env=own, capture_output=True, text=True, check=True)


@pytest.mark.slow
def test_hub_ids_and_revisions_load_without_torch_and_then_from_the_cache(tmp_path, llama_folder):
    def load(*names):
        done = run_against(server, tmp_path, LOAD, *names)
        return dict(zip(names, done.stdout.splitlines(), strict=True))

    # The last checkpoint has its weights in both forms, and an early one only as a pickle.
    last, early = (write_checkpoint(tmp_path / name, name) for name in ("neox", "neox-variants"))
    for folder in (last, early):
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        torch_file.write(folder / "pytorch_model.bin", tensors)
    (early / "model.safetensors").unlink()
    hrm, trm = DATA / "hrm-rope", DATA / "trm-mlp"
    models = {
        "lab/hrm": loaded(hrm),
        "lab/hrm:checkpoint": loaded(hrm),
        "lab/hrm@v2.0:step_65100": loaded(trm),
        "lab/run": loaded(last),
        "lab/run@refs/pr/1": loaded(last),
        "lab/steps@step1": loaded(early),
        f"lab/steps@{commit_of(early)}": loaded(early),
        "lab/busy": loaded(llama_folder),
    }
    refusals = {
        "lab/hrm:step_1": "has no file named step_1",
        "lab/typo@step1": "neither a path here nor a repository",
        "lab/gated": "is gated.*hf auth login",
        "lab/steps@step3": "lab/steps has no revision 'step3'",
        f"lab/steps@{'0' * 40}": "has no revision '0000",
    }
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = set()
        server.repos = {
            "lab/hrm": {"main": hrm, "v2.0": trm},
            "lab/run": {"main": last, "refs/pr/1": last},
            "lab/steps": {"main": last, "step1": early},
            "lab/busy": {"main": llama_folder, "before": llama_folder, "next": last},
            "lab/gated": {"main": llama_folder},
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = load(*models, *refusals)
        server.shutdown()
    assert {name: online[name] for name in models} == models
    for name, message in refusals.items():
        assert re.search(message, online[name])
    assert ("lab/run", "pytorch_model.bin") not in server.asked

    offline = load(*models, "lab/steps@step2")
    assert "Could not get lab/steps@step2 from the Hugging" in offline.pop("lab/steps@step2")
    assert offline == models


@pytest.mark.slow
def test_a_cache_without_spare_files_loads_offline_and_one_without_needed_ones_does_not(
    tmp_path, llama_folder
):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    for spare in ("tokenizer.model", "model.fp16.safetensors"):
        (folder / spare).write_text("not read")
    fill = """
from huggingface_hub import snapshot_download
snapshot_download("lab/enough", ignore_patterns=["tokenizer.model", "*.fp16.*"])
snapshot_download("lab/short", ignore_patterns=["tokenizer.model", "tokenizer_config.json"])
snapshot_download("lab/whole")
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = set()
        server.repos = {f"lab/{name}": {"main": folder} for name in ("enough", "short", "whole")}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        run_against(server, tmp_path, fill)
        assert "Fetching" not in run_against(server, tmp_path, LOAD, "lab/whole").stderr
        server.shutdown()
    enough, short = run_against(
        server, tmp_path, LOAD, "lab/enough", "lab/short"
    ).stdout.splitlines()
    assert enough == loaded(folder)
    assert "only a part of it is in the cache" in short


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        RuntimeError(f"IO Error: {os.strerror(errno.ENOSPC)} (os error 28)"),
    ],
)
def test_a_full_disk_is_not_blamed_on_the_connection(error, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(InputError, match=r"Cannot store lab/run in .*(quota|space).*HF_HUB_CACHE"):
        convert.load("lab/run")


def test_a_local_path_may_hold_an_at_sign_and_has_no_commit(tmp_path, llama_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama_folder, "runs/small@step1")
    assert convert.load("runs/small@step1").config == convert.load(llama_folder).config
    assert sources.commit("runs/small@step1") is sources.commit("bundled:small-gru") is None
    for mistyped in ("runs/small@step2", "runs/small@refs/pr/1", "lab/run@", "lab/run@../x"):
        with pytest.raises(InputError, match="There is no model at"):
            convert.load(mistyped)
