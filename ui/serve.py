"""Start Streamlit on loopback, with no outside contact: `serve.py PORT`."""

import sys
from pathlib import Path

from streamlit import net_util
from streamlit.web import cli

_SETTINGS = [
    "--server.address=127.0.0.1",
    "--server.allowedHosts=127.0.0.1",
    "--server.allowedHosts=localhost",
    "--server.headless=true",
    "--server.fileWatcherType=none",
    "--browser.gatherUsageStats=false",
    "--client.toolbarMode=viewer",
    # The default red would make the chosen row look like a failure.
    "--theme.light.primaryColor=#1c6dd0",
    "--theme.dark.primaryColor=#5ba3f5",
]

if __name__ == "__main__":
    # For a WebSocket from an unknown origin Streamlit asks outside services for this machine's addresses, and no
    # setting stops that.
    net_util.get_internal_ip = net_util.get_external_ip = lambda: None  # type: ignore[assignment]
    app = Path(__file__).with_name("app.py")
    cli.main(["run", str(app), f"--server.port={sys.argv[1]}", *_SETTINGS], prog_name="streamlit")
