# The sandbox router. Any Debian or Ubuntu base with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=python:3.12-slim-bookworm
FROM ${BASE_IMAGE}

# Reasoning Gym needs pycosat, which has no wheels, so it is built against Python's headers.
RUN missing=$(command -v g++ >/dev/null || echo g++; \
        test -f "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || echo python3-dev) \
    && if [ -n "$missing" ]; then \
        apt-get update && apt-get install -y --no-install-recommends $missing && rm -rf /var/lib/apt/lists/*; \
    fi
# Most contest programs include this header, and parsing it is most of their compile time. The compiler uses
# the precompiled form only with the flags of sandbox/grpo_sandbox/builds.py.
RUN header=$(find /usr/include -path '*/bits/stdc++.h' -not -path '*/32/*' | sort | tail -n 1) \
    && g++ -std=gnu++17 -O2 -pthread -DONLINE_JUDGE -DEVAL -w -x c++-header "$header" -o "$header.gch"
# Slim images come without bytecode, so each test would compile the standard modules that it imports.
RUN python3 -m compileall -q -x '/(tests?|site-packages|lib2to3)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

ENV PATH=/opt/venv/bin:${PATH} PYTHONUNBUFFERED=1
COPY pyproject.toml constraints.txt images/install-dependencies.sh /src/
RUN /src/install-dependencies.sh sandbox,reasoning-gym
COPY . /src
RUN pip install --no-cache-dir --no-deps /src

USER 65532:65532
ENTRYPOINT ["python", "-m", "grpo_sandbox"]
