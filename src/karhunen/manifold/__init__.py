"""Embeddings made from distances."""

from karhunen.manifold._isomap import Isomap
from karhunen.manifold._mds import ClassicalMDS
from karhunen.manifold._tsne import TSNE

__all__ = ["TSNE", "ClassicalMDS", "Isomap"]
