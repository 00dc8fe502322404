// Scores three candidates with the ranker of docs/scoring.md:  node score.js localhost:8001
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const proto = path.join(__dirname, "../../protos/ragbag/v1/ragbag.proto");
// A JavaScript number cannot hold every 64-bit key, so those travel as strings.
const { Recommender } = grpc.loadPackageDefinition(loadSync(proto, { longs: String })).ragbag.v1;

// Spreads calls over a name's addresses, and retries while a replica loads or stops.
const serviceConfig = {
  loadBalancingConfig: [{ round_robin: {} }],
  methodConfig: [{
    name: [{ service: "ragbag.v1.Recommender" }],
    retryPolicy: {
      maxAttempts: 5, initialBackoff: "0.1s", maxBackoff: "2s", backoffMultiplier: 3,
      retryableStatusCodes: ["UNAVAILABLE"],
    },
  }],
};
const client = new Recommender(process.argv[2], grpc.credentials.createInsecure(), {
  "grpc.service_config": JSON.stringify(serviceConfig),
});

const request = {
  inputs: [
    { name: "item", shape: [3], ints: [12, 7, 99] },
    { name: "price", shape: [3], floats: [0.1, 2, 1.5] },
  ],
  shared: [
    { name: "user", ints: [7] },
    { name: "history", shape: [4], ints: [3, 1, 4, 1] },
  ],
};
client.score(request, { deadline: Date.now() + 10_000 }, (error, reply) => {
  client.close();
  if (error) {
    console.error(error.metadata.get("ragbag-reason")[0] ?? grpc.status[error.code], error.details);
    process.exitCode = 1;
  } else {
    console.log(reply.revision, ...reply.outputs[0].floats);
  }
});
