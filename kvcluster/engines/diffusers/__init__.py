"""An approximate step cache (TeaCache) for diffusers. The names in `__all__` are public.

cache = enable_step_cache(pipeline, threshold=0.25)
image = pipeline(prompt, num_inference_steps=28).images[0]
"""

from kvcluster.engines.diffusers.branches import stamp
from kvcluster.engines.diffusers.cache import StepCache, enable_step_cache
from kvcluster.engines.diffusers.extractors import Extractor
from kvcluster.engines.diffusers.guidance import guide
from kvcluster.engines.diffusers.requests import StepRequest

__all__ = ["Extractor", "StepCache", "StepRequest", "enable_step_cache", "guide", "stamp"]
