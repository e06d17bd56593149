"""In Chromium: a language model's prompt box, and the menu for its KV cache."""

from playwright.sync_api import expect

from tests.llama_cpp import models


def test_user_narrows_the_cache_and_reads_both_answers(torch, notebook, tmp_path):
    models.saved(tmp_path, models.random_model("llama", num_hidden_layers=2), "smollm")
    load = f"ex = explorer.load({str(tmp_path)!r}, inputs=['hello there, you'], device='cpu')"
    nb = notebook([f"import explorer\n{load}\nex", "print(ex.kv_cache)"])
    nb.run(0)
    widget = nb.widget()
    expect(widget.card("kv_cache")).to_have_text("2.1 MB")
    expect(widget.field("Budget")).to_have_value("max_kl")
    widget.field("KV cache").select_option("q4_0")
    expect(widget.card("kv_cache")).to_have_text("295 kB")
    assert nb.run(1) == "q4_0\n"

    widget.field("Prompt").fill("<b>hello</b>")
    widget.field("Prompt").press("Enter")
    outcome = widget.root.locator('.pe-status[data-line="generate"]')
    expect(outcome).to_contain_text("The answers part at token")
    expect(outcome.locator("mark")).to_have_count(2)
    widget.press("Undo")
    expect(widget.field("KV cache")).to_have_value("")
    expect(outcome).to_contain_text("The plan has changed since this answer.")

    widget.field("Target").select_option("compressed-tensors")
    expect(widget.field("File format")).to_have_value("")
    expect(widget.field("KV cache").locator('[value="q4_0"]')).to_be_disabled()
