"""Resolves HiSparse's flags for a model: which selector runs, and what a request holds on device.

With HiSparse, a request's KV lives in host memory, and each step attends only to the top k tokens
that a *selector* picks. On the device, a request has a *hot buffer* of recently picked KV, and
*summaries* of all its tokens, which the selector scores. The selector is the model's own indexer if
it has one (DeepSeek-V3.2), or else Quest, which picks whole pages. `engine/hisparse/` implements
this.
"""

from dataclasses import dataclass

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig

_DEFAULT_TOP_K = 2048
_MIN_TOP_K_PAGES = 3  # Quest needs a request's first page, its newest, and one page to choose.
_MAX_NEWEST_PAGES = 4


@dataclass(frozen=True)
class HiSparseConfig:
    """HiSparse's settings for one model, with every default filled in. Sizes are in tokens."""

    selector: str  # "quest", or "indexer" for a model that has its own selector.
    top_k: int
    buffer_size: int  # The capacity of one request's hot buffer.
    page_size: int
    slots_per_page: int  # The tokens that fit in one device page of a hot buffer.
    summaries_per_page: int  # The tokens whose summaries fit in one device page.

    @property
    def is_lossy(self) -> bool:
        """Whether the output may differ from that of a worker without HiSparse."""
        return self.selector == "quest"

    @property
    def newest_pages(self) -> int:
        """How many of a request's last pages Quest always selects, counting the unfinished one."""
        return min(self.top_k // self.page_size // 2, _MAX_NEWEST_PAGES)

    def slot_pages(self, num_tokens: int) -> int:
        """The device pages for the hot buffer of a request of this length."""
        return -(-min(num_tokens, self.buffer_size) // self.slots_per_page)

    def summary_pages(self, num_tokens: int) -> int:
        """The device pages for the summaries of a request of this length."""
        return -(-num_tokens // self.summaries_per_page)

    def device_pages(self, num_tokens: int) -> int:
        return self.slot_pages(num_tokens) + self.summary_pages(num_tokens)


def resolve_hisparse_config(config: ModelConfig, settings: EngineSettings) -> HiSparseConfig | None:
    """Return a decode worker's HiSparse settings, or None if HiSparse is off.

    Raise `ConfigError` if the flags do not suit the model or each other.
    """
    top_k, buffer_size = settings.hisparse_top_k, settings.hisparse_device_buffer_size
    page_size, latent = settings.page_size, config.latent
    if not settings.enable_hisparse:
        if top_k or buffer_size or settings.hisparse_host_tokens:
            raise ConfigError("the --hisparse- flags need --enable-hisparse")
        return None
    if any(config.windows):
        raise ConfigError("--enable-hisparse does not work with a model that has sliding windows")
    if config.recurrent:
        raise ConfigError("--enable-hisparse does not work with a model that has recurrent layers")
    if config.has_attention_sinks or config.num_kv_shared_layers:
        raise ConfigError("--enable-hisparse does not work with attention sinks or shared KV")
    if latent and not latent.has_indexer:
        raise ConfigError(
            "--enable-hisparse does not work with latent attention that has no indexer"
        )
    if latent and top_k not in (None, latent.index_topk):
        raise ConfigError(
            f"this model selects its own top {latent.index_topk}. Leave --hisparse-top-k out."
        )
    top_k = latent.index_topk if latent else top_k or _DEFAULT_TOP_K
    buffer_size = buffer_size or 2 * top_k
    if buffer_size < top_k:
        raise ConfigError(
            f"--hisparse-device-buffer-size {buffer_size} is less than the top k of {top_k}"
        )
    if latent:
        items = page_size * latent.token_width
        per_page = items // latent.key_width, items // latent.index_head_dim
        return HiSparseConfig("indexer", top_k, buffer_size, page_size, *per_page)
    top_k, buffer_size = (-(-tokens // page_size) * page_size for tokens in (top_k, buffer_size))
    if top_k < _MIN_TOP_K_PAGES * page_size:
        raise ConfigError(
            f"--hisparse-top-k must be at least {_MIN_TOP_K_PAGES} pages of {page_size}"
        )
    # Quest's summary of a page is its keys' minima and maxima, as large as one token's K and V.
    return HiSparseConfig("quest", top_k, buffer_size, page_size, page_size, page_size * page_size)
