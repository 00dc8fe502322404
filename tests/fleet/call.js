// Makes the calls that standard input describes, all at once, and prints what came of each.
const fs = require("node:fs");
const path = require("node:path");
const grpc = require("@grpc/grpc-js");
const { loadSync } = require("@grpc/proto-loader");

const proto = path.join(__dirname, "../../protos/ragbag/v1/ragbag.proto");
const types = loadSync(proto, { longs: String, bytes: String, keepCase: true });
const { Recommender } = grpc.loadPackageDefinition(types).ragbag.v1;

const { address, calls, tls, options } = JSON.parse(fs.readFileSync(0));
const credentials = tls
  ? grpc.credentials.createSsl(...tls.map((file) => fs.readFileSync(file)))
  : grpc.credentials.createInsecure();
const client = new Recommender(address, credentials, options);

function failure(error) {
  return { code: grpc.status[error.code], reason: error.metadata.get("ragbag-reason")[0], words: error.details };
}

function call([method, request]) {
  return new Promise((resolve) => {
    if (method !== "Stream") {
      client[method](request, (error, reply) => resolve(error ? failure(error) : reply));
      return;
    }
    const stream = client.Stream();
    const answers = [];
    stream.on("data", (message) => answers.push(...message.answers));
    stream.on("error", (error) => resolve(failure(error)));
    stream.on("end", () => resolve(answers));
    request.forEach((message) => stream.write(message));
    stream.end();
  });
}

Promise.all(calls.map(call)).then((outcomes) => {
  console.log(JSON.stringify(outcomes));
  client.close();
});
