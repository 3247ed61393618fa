"""Code that only one kind of comparison uses: cross-runtime, dump, sharded, replicas or compiled."""
