# From the top of the checkout: docker build --file deploy/Dockerfile --tag restante .
FROM python:3.13-slim-trixie AS build
WORKDIR /src
COPY requirements.txt .
RUN python -m venv /opt/restante \
    && /opt/restante/bin/pip install --no-cache-dir --requirement requirements.txt
COPY . .
RUN /opt/restante/bin/pip install --no-cache-dir --no-deps . && /opt/restante/bin/pip check

FROM python:3.13-slim-trixie
# For `backup` and `restore`, which need the server's major version: see compose.yaml.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends postgresql-client-17 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home restante
COPY --from=build /opt/restante /opt/restante
ENV PATH=/opt/restante/bin:$PATH
USER 10001
EXPOSE 8000
# For `web`. Turn it off for the other commands, which listen on no port.
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["restante"]
CMD ["web", "--host", "0.0.0.0"]
