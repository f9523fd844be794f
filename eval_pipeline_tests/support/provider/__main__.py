import argparse
import json
from dataclasses import fields

from aiohttp import web

from eval_pipeline_tests.support import provider
from eval_pipeline_tests.support.provider.options import Options
from eval_pipeline_tests.support.provider.server import BACKLOG, HOST, Server


def main() -> None:
    parser = argparse.ArgumentParser(
        description=provider.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8900)
    defaults = Options()
    for option in fields(Options):
        default = getattr(defaults, option.name)
        parse = json.loads if isinstance(default, dict) else type(default)
        kind = {"action": "store_true"} if parse is bool else {"type": parse, "default": default}
        parser.add_argument(f"--{option.name.replace('_', '-')}", **kind, **option.metadata)
    flags = vars(parser.parse_args())
    port = flags.pop("port")
    app = Server(Options(**flags)).build_application()
    web.run_app(
        app, host=HOST, port=port, backlog=BACKLOG, print=None, access_log=None, shutdown_timeout=1
    )


main()
