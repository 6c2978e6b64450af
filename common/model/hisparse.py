"""What HiSparse's flags mean for a model: the selector, and a request's device pages."""

from dataclasses import dataclass

from kvrelay.common.config.settings import EngineSettings
from kvrelay.common.errors import ConfigError
from kvrelay.common.model.config import ModelConfig

_DEFAULT_TOP_K = 2048
_LEAST_PAGES = 3  # Quest's first page, its newest, and one that it chooses.
_NEWEST_PAGES = 4


@dataclass(frozen=True)
class HiSparseConfig:
    """Sizes are in tokens."""

    selector: str  # "quest", or "indexer" for the model's own.
    top_k: int
    buffer_size: int
    page_size: int
    slots_per_page: int  # What a device page holds as part of a hot buffer,
    summaries_per_page: int  # and what it covers when it holds the selector's data.

    @property
    def is_lossy(self) -> bool:
        return self.selector == "quest"

    @property
    def newest_pages(self) -> int:
        """Those that Quest always selects, the one being written included."""
        return min(self.top_k // self.page_size // 2, _NEWEST_PAGES)

    def slot_pages(self, num_tokens: int) -> int:
        return -(-min(num_tokens, self.buffer_size) // self.slots_per_page)

    def summary_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self.summaries_per_page)

    def device_pages(self, num_tokens: int) -> int:
        return self.slot_pages(num_tokens) + self.summary_pages(num_tokens)


def resolve_hisparse_config(config: ModelConfig, settings: EngineSettings) -> HiSparseConfig | None:
    """For a decode worker. Raises if the flags do not suit the model or each other."""
    top_k, buffer_size = settings.hisparse_top_k, settings.hisparse_device_buffer_size
    size, latent = settings.page_size, config.latent
    if not settings.enable_hisparse:
        if top_k or buffer_size or settings.hisparse_host_tokens:
            raise ConfigError("the --hisparse- flags need --enable-hisparse")
        return None
    if any(config.windows):
        raise ConfigError("--enable-hisparse does not work with a model that has sliding windows")
    if config.mamba:
        raise ConfigError("--enable-hisparse does not work with a model that has recurrent layers")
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
        items = size * latent.token_width
        per_page = items // latent.key_width, items // latent.index_head_dim
        return HiSparseConfig("indexer", top_k, buffer_size, size, *per_page)
    top_k, buffer_size = (-(-tokens // size) * size for tokens in (top_k, buffer_size))
    if top_k < _LEAST_PAGES * size:
        raise ConfigError(f"--hisparse-top-k must be at least {_LEAST_PAGES} pages of {size}")
    # A page's minima and maxima take as much room as one token's K and V.
    return HiSparseConfig("quest", top_k, buffer_size, size, size, size * size)
