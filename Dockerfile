FROM python:3.11-bookworm AS build
COPY . /source
RUN pip install --no-cache-dir build && python -m build --outdir /dist /source

FROM python:3.11-slim-bookworm
COPY --from=build /dist/*.whl /dist/
RUN pip install --no-cache-dir /dist/*.whl
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENV RAGBAG_HOST=0.0.0.0
EXPOSE 8001
ENTRYPOINT ["ragbag"]
CMD ["serve", "/models/model.ragbag"]
