#!/bin/bash
# Ends what up.sh started, and any second node.
set -eu
. "$(dirname "$0")/env.sh"
end_node "$STATE/second"
end_node "$STATE"
