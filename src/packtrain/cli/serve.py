"""Answer OpenAI's API with a model, to try or evaluate it."""

from importlib.util import find_spec

from packtrain.config.serving import ServeOptions
from packtrain.errors import UsageError


def run(options: ServeOptions) -> None:
    if not (find_spec("starlette") and find_spec("uvicorn")):
        raise UsageError("serve needs a package that is missing: pip install 'packtrain[serve]'")
    from packtrain.tools.serve.access import key_for, listen

    key = key_for(options.host)
    with listen(options.host, options.port) as listener:  # before torch is imported, so that a mistake shows at once
        from packtrain.tools.serve.server import serve

        serve(options, listener, key)
