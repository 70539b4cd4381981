"""`patch` on attention that is written in other ways: it keeps the result on every branch, or refuses."""

import copy
import linecache

import pytest
import torch
from torch import nn

from rope_backends import patch, patched_layers

SOURCE = """
import torch
from torch import nn

def turn(x, cos, sin):
    u, v = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat([-v, u], -1) * sin[:, None]

class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-5

    def forward(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(8, 64), Norm()

    def forward(self, x, cos, sin, rare=False):
        raw = self.project(x).unflatten(2, (8, 8))
        q = self.norm(raw)
        pass
        return [turn(q, cos, sin)]
"""
INNER = """def rotate(x, cos, sin{}):
            return turn(x, cos, sin){}
        """


def attention(old="pass", new="pass"):
    assert old in SOURCE
    text = SOURCE.replace(old, new)
    file, names = f"<attention {hash(text)}>", {"__name__": "attention"}
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    torch.manual_seed(0)
    angles = torch.randn(5, 4).repeat(1, 2)
    return names["Attention"](), {"x": torch.randn(2, 5, 8), "cos": angles.cos(), "sin": angles.sin()}


def assert_same(model, own, given):
    found = []
    for each in (model, own):
        each.norm.weight.data = torch.linspace(-1, 2, 8)
        output = each(**given)[0]
        weights = [*each.parameters(), *(x for x in given.values() if getattr(x, "requires_grad", False))]
        found.append([output, *torch.autograd.grad(output.sin().sum(), weights, materialize_grads=True)])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("old", "new", "fuses"),
    [
        ("pass", "pass", True),
        ("pass", "width = q.shape[-1]", True),
        ("pass", "if rare: return [q]", True),
        ("pass", "if rare: q = q * 2", True),
        ("pass", "if rare: q.transpose(1, 2)[:, 0] = 1", True),
        ("pass", "if rare: q = q.transpose(2, 3)", True),
        ("pass", "q = torch.cat([q, raw], 0 if rare else 1)[:2, :5]", False),
        ("pass", "q = q.transpose(2, 3).contiguous()", False),
        ("pass", "if rare: q *= 2", False),
        ("pass", "with torch.no_grad(): peak = q.max() if rare else 0", False),
        ("* self.weight", "* self.weight.abs()", False),
        ("* self.weight", "* self.weight.detach()", False),
        ("x.square().mean(-1, keepdim=True)", "x.square().mean(-1, keepdim=True).detach()", False),
        ("x.square().mean(-1,", "x.square().mean((-2, -1),", False),
        ("keepdim=True) + self.eps)", "keepdim=True).clamp(min=self.eps))", False),
        ("torch.cat([-v, u], -1)", "torch.cat([v, -u], -1)", True),
        ("return [turn(", INNER.format("", "") + "return [rotate(", True),
    ],
)
def test_every_branch_keeps_its_result(old, new, fuses):
    own, given = attention(old, new)
    model = patch(copy.deepcopy(own), given, kernel="torch")
    assert ("norm" in patched_layers(model)[""]) == fuses
    for rare in (False, True):
        assert_same(model, own, given | {"rare": rare})


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("u, v = x.chunk(2, -1)", "u, v = x.detach().chunk(2, -1)", "no rotation"),
        ("u, v = x.chunk(2, -1)", "u, v = x.clamp(-99, 99).chunk(2, -1)", "no rotation"),
        ("[-v, u]", "[v, u]", "no rotation"),
        ("turn(q, cos, sin)]", "q * cos[:, None]]", "no layer calls"),
        ("turn(q, cos, sin)]", "turn(q, cos + torch.arange(8), sin)]", "different angles"),
        ("return [turn(", INNER.format(", g=self.norm.weight", " * g") + "return [rotate(", "more than its"),
        ("return [turn(", INNER.format(", g=1 + rare", " * g") + "return [rotate(", "more than its"),
        ("return [turn(", INNER.format("", " * (1 + rare)") + "return [rotate(", "more than its"),
        (
            "return [turn(",
            INNER.format("", "") + "return [(torch.add if rare else rotate)(",
            "another function",
        ),
        (
            "return [turn(",
            INNER.format("", "") + "if rare: rotate = None\n        return [rotate(",
            "another func",
        ),
        ("pass", "raw.data.mul_(2)", "overwritten"),
        ("pass", "q = q.no_such_method()", "fails on our input"),
    ],
)
def test_what_would_differ_is_refused(old, new, reason):
    model, given = attention(old, new)
    kind = type(model)
    with pytest.raises(ValueError, match=reason):
        patch(model, given, kernel="torch")
    assert type(model) is kind and not model._forward_hooks


def test_a_function_that_holds_a_weight_is_refused_even_while_that_is_one():
    model, given = attention("[turn(", "[self.turn(")
    turn = model.forward.__globals__["turn"]
    model.turn = lambda x, cos, sin: turn(x, cos, sin) * model.norm.weight
    with pytest.raises(ValueError, match="more than its arguments"):
        patch(model, given, kernel="torch")


def test_a_source_that_has_changed_since_its_import_is_not_used():
    model, given = attention("pass", "unused = 1 + x")
    lines = linecache.cache[model.forward.__code__.co_filename][2]
    lines[:] = [line.replace("1 + x", "1 - x") for line in lines]
    with pytest.raises(ValueError, match="not patched"):
        patch(model, given, kernel="torch")


def test_tables_that_are_learnt_get_their_gradient():
    own, given = attention()
    model = patch(copy.deepcopy(own), given, kernel="torch")
    assert_same(model, own, given | {"cos": nn.Parameter(given["cos"])})
