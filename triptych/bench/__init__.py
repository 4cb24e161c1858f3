"""`triptych bench`: fixed workloads against any OpenAI-compatible server. See docs/benchmark.md."""
