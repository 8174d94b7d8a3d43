"""The `architectures` of a patched checkpoint's config.

TRL and `transformers serve` load with `getattr(transformers, config.architectures[0])`. A model's own class knows no
pattern, so a config that has been read names the Auto class that builds that class and patches it.
"""

from ..models.parts import stock_classes


def as_auto(names: list[str] | None, config_class: type) -> list[str] | None:
    autos = {stock.__name__: auto for auto, stock in reversed(stock_classes(config_class).items())}
    return names and [autos.get(name, name) for name in names]


def as_stock(names: list[str] | None, config_class: type) -> list[str] | None:
    stocks = stock_classes(config_class)
    return names and [stocks[name].__name__ if name in stocks else name for name in names]
