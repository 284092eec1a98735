"""Maps loop nests onto vectors and the threads of torch's own OpenMP team."""
