"""Finds the operators in a graph. The PyTorch back end and the ONNX pass share it.

A front end describes its graph as `Term`s, and rewrites what `find` returns.
"""

from onepass._patterns.fusion import Fusion
from onepass._patterns.products import Product, activated_products, plain_products
from onepass._patterns.search import find
from onepass._patterns.terms import FLOATS, Term, ordered

__all__ = [
    "FLOATS",
    "Fusion",
    "Product",
    "Term",
    "activated_products",
    "find",
    "ordered",
    "plain_products",
]
