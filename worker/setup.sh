#!/bin/sh
# Installs what a bundle's programs need, so that scoring needs no network: Java, Python packages,
# CoreNLP and the image-text model. MUMU itself is removed again, because each program carries its own copy.
#
# Usage: setup.sh PREFIX SOURCE [OPTION...]
#   PREFIX  gets venv/, cache/ (for MUMU_CACHE) and huggingface/ (for HF_HOME)
#   SOURCE  MUMU as pip takes it: a checkout, a wheel or a git URL
#   OPTION  goes to `mumu setup`: --rules FILE, --corenlp DIR, --skip spice,clipscore
# Versions are those of constraints.txt, in the folder above this script.
# EXTRAS names MUMU's extras. `baseline` and `onnx` are only for the reproduction phase.
set -eu

if [ $# -lt 2 ]; then
    echo "Usage: setup.sh PREFIX SOURCE [OPTION...]" >&2
    exit 2
fi
mkdir -p "$1"
prefix=$(cd "$1" && pwd)
source=$2
shift 2
extras=${EXTRAS-clip,baseline,onnx}
python=$prefix/venv/bin/python

if ! command -v java >/dev/null; then
    apt-get update
    # SPICE compiles a driver once, so a JRE is not enough everywhere. Maven fetches CoreNLP.
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends default-jdk-headless maven
fi

case $source in
    *://*) requirement="mumu${extras:+[$extras]} @ $source" ;;
    *) requirement="$source${extras:+[$extras]}" ;;
esac
"${PYTHON:-python3}" -m venv "$prefix/venv"
# The kit's template imports safetensors.
"$python" -m pip install --quiet --constraint "$(dirname "$0")/../constraints.txt" "$requirement" safetensors

MUMU_CACHE=$prefix/cache HF_HOME=$prefix/huggingface "$prefix/venv/bin/mumu" setup "$@"
"$python" -m pip uninstall --quiet --yes mumu

# The worker takes root's right to read others' files away.
mkdir -p "$prefix/cache" "$prefix/huggingface"
chmod -R a+rX "$prefix/cache" "$prefix/huggingface"
echo "The worker's environment is in $prefix."
