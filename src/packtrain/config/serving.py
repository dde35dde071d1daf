"""Options of `serve`."""

from ipaddress import ip_address
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from packtrain.config.base import Name, SeedOptions
from packtrain.config.commands import PolicyOptions
from packtrain.config.data import ModelOptions, TrustOptions
from packtrain.config.sampling import CacheOptions


def _ip_address(host: str) -> str:
    try:
        return str(ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise ValueError("give an IP address of this machine, or localhost") from None


class ServeOptions(ModelOptions, TrustOptions, SeedOptions, PolicyOptions, CacheOptions):
    """serving"""

    common = ("model", "port")
    without = ("train_on", "long_chats")

    model: Name = ""
    """a Hugging Face model name or a folder"""
    attach: Name | None = None
    """instead of --model, the --share-weights socket of a run in progress"""
    host: Annotated[str, AfterValidator(_ip_address)] = "127.0.0.1"
    """the address to listen on; any but loopback needs a key in PACKTRAIN_API_KEY"""
    port: int = Field(8000, ge=0, le=65535)
    """the port to listen on; 0 takes a free one"""
    served_model_name: str | None = Field(None, min_length=1)
    """the name that requests give as their model (default: --model, or live with --attach)"""
    max_new_tokens: int = Field(2048, ge=1)
    """the most tokens in a completion whose request sets no limit"""
    max_queue: int = Field(1024, ge=1)
    """the most completions that run or wait; further requests get status 429"""

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.model) == bool(self.attach):
            raise ValueError("give either --model or --attach")
        return self

    @property
    def name(self) -> str:
        return self.served_model_name or self.model or "live"
