"""Only the names of CuPy's sparse types, which anndata imports wherever it finds CuPy."""


class spmatrix:
    pass


class csr_matrix(spmatrix):
    pass


class csc_matrix(spmatrix):
    pass


class coo_matrix(spmatrix):
    pass
