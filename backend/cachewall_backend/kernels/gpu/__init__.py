"""Triton kernels. They read and write the pages in place, and check each page's stamp as they do."""
