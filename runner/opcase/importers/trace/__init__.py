"""The problem files of FlashInfer-Bench and SOL-ExecBench, as a project of plugins and cases."""
