"""The connector logs under vLLM's logger, which is the one that an engine has set up."""

import logging

logger = logging.getLogger("vllm.kvcluster")
