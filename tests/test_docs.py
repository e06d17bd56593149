"""Every example in the README and the manual runs, on stand-ins for the files that it names."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from IPython.core.interactiveshell import InteractiveShell
from PIL import Image

import explorer
from explorer import nn
from explorer.app.cli import main
from explorer.formats.presets import PRESETS
from explorer.gluon.mxnet.operators.registry import translation_names
from tests.llama_cpp import models as language_models
from tests.support import ROOT, drift_of, f32, node, only, onnx_model

DOCS = ROOT / "docs"
PAGES = {"README.md": ROOT / "README.md"}
PAGES |= {page.relative_to(DOCS).as_posix(): page for page in sorted(DOCS.rglob("*.md"))}
FOR_CONTRIBUTORS = [page for page in PAGES if page.startswith(("architecture", "internals/"))]
SOURCE_FOLDERS = (
    "explorer",
    "tests",
    "scripts",
    "benchmarks",
    "notebooks",
    "docs",
    "binder",
    ".ci",
)
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
WORDS = "<pad> </s> <unk> translate English to German : Good morning .".split()


def examples(page, language):
    return [code for kind, code in FENCE.findall(PAGES[page].read_text()) if kind == language]


def pages_with(language):
    return [page for page in PAGES if examples(page, language)]


def code_words(page):
    """The words between backticks, outside the examples."""
    return " ".join(re.findall(r"`([^`]+)`", FENCE.sub("", PAGES[page].read_text()))).split()


def source_text():
    return "".join(file.read_text() for file in (ROOT / "explorer").rglob("*.py"))


@pytest.fixture(autouse=True)
def _in_an_empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))


def save_dense_model(rng):
    """Write model.onnx, and return batches for it."""
    batches = list(f32(rng.normal(size=(4, 16, 32))))
    nodes = [node("MatMul", "x w", "h", "dense"), node("MatMul", "h w", "y", "head")]
    weights = {"w": f32(rng.normal(size=(32, 32)))}
    onnx.save(onnx_model(nodes, {"x": batches[0]}, weights), "model.onnx")
    return batches


def save_photos(folder):
    for colour in ("red", "blue"):
        Path(folder, colour).mkdir(parents=True)
        Image.new("RGB", (9, 8), colour).save(Path(folder, colour, "0.png"))


def word_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return tokenizer


def save_t5(torch):
    """A folder of the model's name takes its place. As there, a norm's square overflows."""
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.encoder.block[0].layer[0].SelfAttention.o.weight.data *= 3000
    save_with_tokenizer(model, "google/flan-t5-small")


def save_with_tokenizer(model, name):
    import transformers

    model.save_pretrained(name)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_tokenizer(), pad_token="<pad>"
    )
    tokenizer.save_pretrained(name)


# A page that names a user's files or variables has a fixture here. It yields the variables, into
# which the examples' own then go, and checks them afterwards.


@pytest.fixture
def readme_md(torch, capsys):
    save_t5(torch)
    yield (found := {})
    assert "The Pow in" in capsys.readouterr().out
    assert 0 < found["ex"].run().drift <= 0.02
    assert Path("t5.onnx").exists()


@pytest.fixture
def guides_quantise_and_deploy_md(torch, rng):
    import transformers

    torch.manual_seed(0)
    sizes = {"dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.2}
    config = transformers.DistilBertConfig(vocab_size=len(WORDS), **sizes)
    model = transformers.DistilBertForSequenceClassification(config).eval()
    save_with_tokenizer(model, "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    texts = [" ".join(words) for words in rng.choice(WORDS[3:], (64, 6))]
    Path("reviews.csv").write_text("text,label\n" + "".join(f"{text},1\n" for text in texts[:32]))
    Path("calibration.txt").write_text("\n".join(texts[32:]))
    yield (found := {})
    feed = {
        name: found["tokenizer"](texts[:32], return_tensors="np")[name] for name in found["feed"]
    }
    expected = model(**{name: torch.tensor(x) for name, x in feed.items()}).logits
    assert 0 < drift_of(found["session"].run(None, feed)[0], expected.detach().numpy()) < 0.1
    assert found["found"].met
    assert 0 < found["theirs"].run().drift < 0.2


@pytest.fixture
def guides_float16_md(torch, capsys):
    save_t5(torch)
    Path("prompts.txt").write_text("translate English to German : Good morning .\n")
    Path("other-prompts.txt").write_text("translate German to English : morning Good .\n")
    yield (found := {})
    assert "The Pow in" in capsys.readouterr().out
    assert found["result"].drift > 0.1
    assert 0 < found["other"].run().drift < 0.01
    assert found["model"].lm_head.weight.dtype == torch.float16


@pytest.fixture
def targets_md():
    yield (found := {})
    assert found["summary"].runtime.drift == pytest.approx(found["ex"].run().drift, rel=0.1)


@pytest.fixture
def smollm(torch):
    model = language_models.random_model("llama", tie_word_embeddings=True, intermediate_size=256)
    language_models.saved("HuggingFaceTB/SmolLM2-135M-Instruct", model, "smollm")
    Path("unseen.txt").write_text(language_models.TEXT)
    Path("seen.txt").write_text("\n".join(f"{n}: {language_models.HARD}" for n in range(16)))


@pytest.fixture
def language_models_md(smollm):
    yield (found := {})
    assert len(found["made"].reference_tokens) == 32
    assert found["ex"].run().kl_divergence > 0


@pytest.fixture
def compressed_tensors_md(smollm):
    yield {}
    assert "quantization_config" in json.loads(Path("smol-int4/config.json").read_text())


@pytest.fixture
def guides_language_model_md(smollm):
    yield (found := {})
    assert found["found"].met
    assert found["found"].result.kl_divergence < found["plain"].kl_divergence
    assert Path("smol.gguf").stat().st_size <= 1.03 * found["plain"].memory.parameters


@pytest.fixture
def llama_cpp_md(smollm):
    yield (found := {})
    assert found["theirs"].run().drift == pytest.approx(found["ex"].run().drift)


@pytest.fixture
def models_md(torch):
    import transformers

    save_t5(torch)
    save_photos("photos")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("microsoft/resnet-50")
    transformers.ViTImageProcessorPil(size=32).save_pretrained("microsoft/resnet-50")
    module = torch.nn.Bilinear(3, 3, 2)
    torch.save(module.state_dict(), "epoch_12.pt")
    return {"my_module": module, "x": torch.randn(2, 3), "mask": torch.ones(2, 3)}


@pytest.fixture
def data_md(torch, rng):
    Path("onnx").mkdir()
    word_tokenizer().save("tokenizer.json")
    Path("reviews.csv").write_text("text,label\nGood morning,1\nGerman,0\n")
    nodes = [node("Gather", "w ids", "rows"), node("ReduceSum", "rows one", "y", keepdims=0)]
    weights = {"w": f32(rng.normal(size=(len(WORDS), 2))), "one": [1]}
    onnx.save(onnx_model(nodes, {"ids": np.ones((1, 1), int)}, weights), "onnx/model.onnx")

    save_photos("photos")
    Path("preprocessor_config.json").write_text('{"size": {"height": 4, "width": 4}}')
    nodes = [node("GlobalAveragePool", "x", "means"), node("Flatten", "means", "y")]
    onnx.save(onnx_model(nodes, {"x": np.ones((1, 3, 4, 4), "f4")}), "model.onnx")

    module, x, classes = torch.nn.Linear(3, 2), torch.randn(8, 3), torch.arange(8) % 2
    torch.save(module.state_dict(), "epoch_12.pt")
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, classes), 4)
    yield (found := {"net": nn.Dense(2), "loader": loader})
    expected = (module(x)[:, 0] - classes).abs().mean().item()
    assert found["ex"].run().metric == pytest.approx(expected)


@pytest.fixture
def pytorch_md(torch):
    yield (found := {})
    assert found["y"].dtype == torch.float16
    assert found["report"].drift == pytest.approx(found["ex"].run().drift, rel=0.1)


@pytest.fixture
def scale_md(rng):
    import distributed

    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    batches = save_dense_model(rng)
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as cluster:
        yield (found := {"scheduler": cluster, "batches": batches[:2], "more_batches": batches[2:]})
        with found["client"] as client:
            assert 0 < found["ex"].run(client=client).drift < 0.01
            found["ex"].close()


@pytest.fixture
def any_other_page():
    yield (found := {})
    assert 0 < found["ex"].run().drift < 0.1


@pytest.mark.filterwarnings(
    "ignore:With . samples? held out",
    "ignore:The plan is slower",
    "ignore:Eager PyTorch cannot follow",
)
@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples_run(page, request):
    name = re.sub(r"\W", "_", page.lower())
    variables = request.getfixturevalue(name if name in globals() else "any_other_page")
    code = "\n".join(["import explorer", *examples(page, "python")])
    exec(re.sub(r'"tcp://[^"]*"', "scheduler", code), variables)


@pytest.mark.parametrize("page", pages_with("ipython"))
def test_magics_run(page):
    net, batch = nn.Dense(2), np.ones((3, 4), "f4")
    net.initialize()
    expected = net(batch).asnumpy()
    net.export("model")
    np.save("batch.npy", batch)
    shell = InteractiveShell.instance()
    for line in "".join(examples(page, "ipython")).splitlines():
        ex = shell.run_line_magic(*line.removeprefix("%").split(" ", 1))
    np.testing.assert_allclose(only(ex.run().outputs), expected, 1e-5)


@pytest.mark.parametrize("page", ["command-line.md", "guides/search-and-check.md"])
def test_commands_on_a_model_run(page, rng):
    batches = save_dense_model(rng)
    np.save("batch.npy", np.concatenate(batches))
    for name, batch in zip(("inputs", "validation", "test"), batches, strict=False):
        np.save(name, batch)
    Path("int8.json").write_text("".join(examples(page, "json")))
    script = "".join(examples(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"^explorer (.*)", script, re.MULTILINE)
    assert {main(shlex.split(command, comments=True)) for command in commands} == {0}
    assert Path("small.onnx").exists()


@pytest.mark.parametrize("page", pages_with("json"))
def test_plans_in_json_load(page):
    (text,) = examples(page, "json")
    Path("plan.json").write_text(text)
    assert list(explorer.Plan.load("plan.json")) == list(json.loads(text)["layers"])


@pytest.mark.parametrize("page", PAGES)
def test_every_example_names_a_language_that_is_tested_here(page):
    kinds = {kind for kind, _ in FENCE.findall(PAGES[page].read_text())}
    assert kinds <= {"python", "ipython", "json", "sh"}


def test_mxnets_operators_are_listed():
    listed = PAGES["mxnet.md"].read_text().split("## Operators")[1]
    assert re.findall(r"`(\w+)`", listed) == translation_names()


def test_links_lead_to_files_and_headings():
    for page in [*PAGES.values(), ROOT / "CHANGELOG.md"]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / (target or page.name)
            assert file.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_the_readme_lists_every_page():
    linked = re.findall(r"\(docs/([^)#]*\.md)", PAGES["README.md"].read_text())
    assert {"README.md", *linked} == set(PAGES)


def test_every_format_is_in_the_tables():
    for page in ("formats.md", "exports.md"):
        first_cells = " ".join(re.findall(r"^\|([^|]*)", PAGES[page].read_text(), re.MULTILINE))
        # A row may stand for a run of widths, or for each MX format with its scale rounded up.
        listed = {
            name for name in PRESETS if not re.fullmatch(r"u?int[2-7].*|.*_(ceil|dynamic)", name)
        }
        assert listed <= set(re.findall(r"\w+", first_cells))
    assert all(
        re.sub(r"int[3-6]$", "int2", name) in PAGES["formats.md"].read_text() for name in PRESETS
    )


def test_source_paths_exist():
    """A path may leave out its first folders, as `graph/roles.py` does."""
    paths = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).glob("**/*")]
    paths += [ROOT / folder for folder in SOURCE_FOLDERS]
    known = [f"/{path.relative_to(ROOT).as_posix()}{'/' * path.is_dir()}" for path in paths]
    named = [
        (page, word)
        for page in PAGES
        for word in code_words(page)
        if re.fullmatch(r"[\w./]+(/|\.py|\.js|\.cu|\.ipynb|\.md)|\.ci/\w+", word)
    ]
    assert named
    assert [each for each in named if not any(x.endswith(f"/{each[1]}") for x in known)] == []


def test_pages_that_the_source_names_exist():
    named = set(re.findall(r"docs/([\w/-]+\.md)", source_text()))
    assert named
    assert named <= set(PAGES)


def test_classes_and_constants_named_for_contributors_exist():
    defined = set(re.findall(r"^(?:class )?([A-Z]\w+)\b", source_text(), re.MULTILINE))
    words = (word for page in FOR_CONTRIBUTORS for word in code_words(page))
    named = {found[0] for word in words if (found := re.match(r"[A-Z]\w+", word))}
    assert named - defined == {"CI", "PATH"}  # Variables of the environment.


def test_the_architecture_lists_the_packages_in_the_order_of_their_imports():
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (layers,) = (each["layers"] for each in linter["contracts"] if each["type"] == "layers")
    table = PAGES["architecture.md"].read_text().split("## Packages")[1].split("##")[0]
    rows = re.findall(r"^\| (`[^|]*)", table, re.MULTILINE)
    assert [set(re.findall(r"\w+", row)) for row in rows] == [
        set(re.findall(r"\w+", layer)) for layer in reversed(layers)
    ]
