from explorer.plan.repeated_modules import repeated_blocks, role_of
from explorer.ui.tree import rows_of


def test_tree_gathers_each_containers_layers_and_folds_single_children():
    rows = rows_of(["net.block.0.a", "net.block.1.a", "net.block.0.b", "pool.dense"])
    assert [(row.depth, row.label, row.members) for row in rows] == [
        (0, "net.block", (0, 1, 2)),
        (1, "0", (0, 2)),
        (2, "a", (0,)),
        (2, "b", (2,)),
        (1, "1.a", (1,)),
        (0, "pool.dense", (3,)),
    ]


def test_numbered_siblings_repeat_only_if_their_layers_are_alike():
    inner = ["layer.0.q", "layer.0.k", "layer.0.norm", "layer.1.wi", "layer.1.wo", "layer.1.norm"]
    paths = [f"block.{n}.{name}" for n in range(2) for name in inner] + [
        "block.0.Add",
        "fc1",
        "fc2",
    ]
    blocks = repeated_blocks(paths)
    assert blocks == {"block.0", "block.1"}
    roles = {path: role_of(path, blocks) for path in paths}
    assert [path for path in paths if roles[path] == "block.*.layer.1.norm"] == [
        "block.0.layer.1.norm",
        "block.1.layer.1.norm",
    ]
    assert roles["fc1"] != roles["fc2"]
