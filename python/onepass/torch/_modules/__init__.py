"""The mixins that make a stock module run the kernels. Importing one enrolls it under its kind."""

from onepass.torch._modules import block_mixins, norm_mixins, recurrent_mixins, scopes

__all__ = ["block_mixins", "norm_mixins", "recurrent_mixins", "scopes"]
