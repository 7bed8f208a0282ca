# The test double of the CUDA driver, and the programs that use the CUDA back end.
