"""Room for a socket per open request, which the usual soft limit of 1,024 descriptors does not leave."""

import resource

_WANTED_DESCRIPTORS = 65_536


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED_DESCRIPTORS)), hard))
