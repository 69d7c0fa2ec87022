"""The engine that uses BPF: uprobes, tracepoints and kernel maps."""
