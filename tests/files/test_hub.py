"""Loading by a Hugging Face id, from a server on this machine that stands in for the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import numpy as np
import onnx
import pytest
from huggingface_hub import constants, hf_api

import explorer
from explorer import ExplorerError
from explorer.importers.recognition import located
from tests.support import f32, node, only, onnx_model

X = f32([[1, 2]])


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlparse(self.path).path)
        is_listing = path.startswith("/api/")
        if hub.failure and (hub.fails_listing or not is_listing):
            return self.reply(*hub.failure)
        rest = path.partition("/revision/" if is_listing else "/resolve/")[2]
        revision, _, name = (rest or "main").partition("/")
        commits = {digest(branch.encode()): files for branch, files in hub.branches.items()}
        commit = revision if revision in commits else digest(revision.encode())
        if commit not in commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            files = [{"rfilename": name} for name in commits[commit]]
            found = {"id": "me/m", "sha": commit, "siblings": files}
            return self.reply(200, {}, json.dumps(found).encode())
        content = commits[commit][name]
        hub.fetched.add(name)
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": digest(content)}, content)

    do_HEAD = do_GET

    def reply(self, status, headers, content=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = SimpleNamespace(branches={}, fetched=set(), failure=None, fails_listing=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server.hub
    server.shutdown()
    server.server_close()


def scaling(tmp_path, factor, name="model.onnx"):
    """The files of a model that multiplies by a factor, which is in external data."""
    model = onnx_model([node("MatMul", "x w", "y")], {"x": X}, {"w": f32(factor * np.eye(2))})
    (folder := tmp_path / f"saved{factor}").mkdir()
    onnx.save(model, folder / name, save_as_external_data=True, location="w.bin", size_threshold=0)
    return {f"onnx/{file.name}": file.read_bytes() for file in folder.iterdir()}


def output(model, **options):
    return only(explorer.load(model, inputs=X, device="cpu", **options).run().outputs).tolist()


def test_onnx_repository_loads_at_its_revision_and_then_offline(hub, tmp_path, monkeypatch):
    others = {"onnx/model_int8.onnx": b"", "config.json": b"{}", "README.md": b""}
    hub.branches = {"main": scaling(tmp_path, 2) | others, "v3": scaling(tmp_path, 3)}
    assert (output("me/m"), output("me/m", revision="v3")) == ([[2, 4]], [[3, 6]])
    assert hub.fetched == {"onnx/model.onnx", "onnx/w.bin", "config.json"}
    assert output(located("me/m", None).parents[1]) == [[2, 4]]
    with pytest.raises(ExplorerError, match="has no revision 'v4'"):
        output("me/m", revision="v4")
    hub.failure = 429, {}
    assert output("me/m", revision="v3") == [[3, 6]]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert output("me/m") == [[2, 4]]
    with pytest.raises(ExplorerError, match=r"not cached.*HF_HUB_OFFLINE"):
        output("me/other")


def test_several_onnx_files_are_listed_and_one_can_be_named(hub, tmp_path):
    hub.branches = {"main": scaling(tmp_path, 2, "b.onnx") | {"a.onnx": b""}, "v0": {"x.h5": b""}}
    with pytest.raises(ExplorerError, match=r"a\.onnx, onnx/b\.onnx\. .*'hf://me/m/a\.onnx'"):
        output("me/m")
    assert output("hf://me/m/onnx/b.onnx") == [[2, 4]]
    with pytest.raises(ExplorerError, match=r"c\.onnx is not in"):
        output("hf://me/m/c.onnx")
    with pytest.raises(ExplorerError, match=r"neither an ONNX file.*It has x\.h5"):
        output("me/m", revision="v0")


def test_revision_chooses_the_weights_and_the_tokenizer(hub, tmp_path, torch):
    import transformers

    from explorer.importers.recognition import as_module_source

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "vocab_size": 8}
    models = {}
    for branch, words in {"main": "a b", "old": "b a"}.items():
        vocabulary = {w: n for n, w in enumerate(f"[PAD] [UNK] [CLS] [SEP] [MASK] {words}".split())}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / branch)
        models[branch] = transformers.BertModel(
            transformers.BertConfig(num_hidden_layers=1, **sizes)
        )
        models[branch].save_pretrained(tmp_path / branch, max_shard_size=2000)
        hub.branches[branch] = {f.name: f.read_bytes() for f in (tmp_path / branch).iterdir()}
        hub.branches[branch] |= {"pytorch_model.bin": b"", "onnx/model.onnx": b""}
    for branch, token in {"main": 5, "old": 6}.items():
        source = as_module_source(located("me/m", branch))
        assert source.preprocessing().texts(["a"])["input_ids"].tolist() == [[2, token, 3]]
        assert torch.equal(source.module.pooler.dense.weight, models[branch].pooler.dense.weight)
    assert hub.fetched.isdisjoint({"pytorch_model.bin", "onnx/model.onnx"})


@pytest.mark.parametrize("fails_listing", [True, False])
@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (401, "GatedRepo", "gated: ask for access.*hf auth login"),
        (401, "RepoNotFound", "If it is private, log in"),
        (403, "", "If it is private, log in"),
        (429, "", "rate limit was reached: wait"),
    ],
)
def test_errors_keep_their_advice(hub, monkeypatch, fails_listing, status, code, advice):
    monkeypatch.setattr("time.sleep", lambda _: None)  # The library retries.
    hub.branches, hub.fails_listing = {"main": {"m.onnx": b""}}, fails_listing
    hub.failure = status, {"X-Error-Code": code, "X-Error-Message": "Said the server."}
    with pytest.raises(ExplorerError, match=f"{advice}.*Said the server"):
        output("me/m")


def test_revision_is_refused_for_a_file():
    with pytest.raises(ExplorerError, match="only for a model that is given by its"):
        output("m.onnx", revision="main")


def test_onnx_sentence_model_comes_with_its_pooling(hub):
    tokens = {"x": np.float32([[[1, 2], [3, 4], [9, 9]]]), "attention_mask": np.array([[1, 1, 0]])}
    model = onnx_model([node("Relu", "x", "last_hidden_state")], tokens, None, "last_hidden_state")
    modules = [
        {"type": f"sentence_transformers.models.{kind}", "path": path}
        for kind, path in (("Transformer", ""), ("Pooling", "1_Pooling"))
    ]
    hub.branches["main"] = {
        "onnx/model.onnx": model.SerializeToString(),
        "modules.json": json.dumps(modules).encode(),
        "1_Pooling/config.json": b'{"pooling_mode_mean_tokens": true}',
    }
    outputs = explorer.load("me/m", inputs=tokens, device="cpu").run().outputs
    assert outputs["sentence_embedding"].tolist() == [[2, 3]]
