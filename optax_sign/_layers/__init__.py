"""The layer-wise step. It needs only `init` and `update` of a transformation."""
