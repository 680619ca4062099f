"""A workload as a loop nest in TVM's own form, and the default schedule of any such nest."""
