"""A program of any number of products, which no single function of the package makes."""

from numgemm.api.repeats import Repeats
from numgemm.calls.call import Call, Held
from numgemm.lowering import product
from numgemm.lowering.product_request import Factor, Request


def _lower_chain(program, request):
    out, x, weights, bias = request
    for index, w in enumerate(weights, 1):
        target = out if index == len(weights) else None
        product.lower(program, Request(Factor(x), Factor(w), bias=bias, out=target))
        x = target or program.results.pop()


def _gather(out, x, weights, bias):
    call = Call(x.site)
    target, _ = call.destination(out, None)
    x, *weights = (call.array("x", y) for y in (x, *weights))
    return call.ask(_lower_chain, (target, x, tuple(weights), call.number(bias)))


_repeats = Repeats(_gather)


def chain(site, out, x, *weights, bias):
    """`x = x @ w + bias` for each of the weights. The arrays are the site's own."""
    out, x, *weights = (Held(site, y) for y in (out, x, *weights))
    _repeats.run(out, x, tuple(weights), bias)
