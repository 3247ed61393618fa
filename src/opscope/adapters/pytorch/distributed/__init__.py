"""Recording support for `torch.distributed`: collectives, DTensor shards and process group ranks."""
