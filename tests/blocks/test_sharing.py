import contextlib

import pytest

from explorer import nn


class Tower(nn.HybridBlock):
    def __init__(self, scoped, head=None, **kwargs):
        super().__init__(**kwargs)
        with self.name_scope() if scoped else contextlib.nullcontext():
            self.body = nn.HybridSequential()
            self.body.add(nn.Dense(4), nn.BatchNorm(), nn.LSTMCell(2))
            self.head = nn.Dense(2, prefix=head)


def shared_names(a, b):
    theirs = a.collect_params()
    return {name for name, parameter in b.collect_params().items() if parameter is theirs[name]}


@pytest.mark.parametrize("scoped", [True, False])
def test_params_are_shared_with_every_child(scoped):
    first = Tower(scoped)
    second = Tower(scoped, params=first.collect_params())
    third = Tower(scoped, params=second.collect_params())
    assert shared_names(first, second) == shared_names(first, third) == set(first.collect_params())
    assert third.body[0].weight is first.body[0].weight
    assert not shared_names(first, Tower(scoped))


def test_child_with_another_prefix_keeps_its_own_parameters():
    first = Tower(True, "left_")
    second = Tower(True, "right_", params=first.collect_params())
    assert shared_names(first, second) == {n for n in first.collect_params() if "body" in n}


def test_sequential_shares_what_is_added_to_it():
    def make(params=None):
        net = nn.HybridSequential(prefix="m_", params=params)
        with net.name_scope():
            net.add(nn.Dense(4, in_units=4))
        return net

    first = make()
    assert make(first.collect_params())[0].weight is first[0].weight
