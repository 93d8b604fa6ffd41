"""The schedule for matmuls and dense convolutions on the matrix unit of newer Xeons."""
