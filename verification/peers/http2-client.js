// An HTTP/2 client on one connection. It sends a request for each line of stdin, and prints each event.
//
// Usage: node http2-client.js ORIGIN TLS_OPTIONS_AS_JSON

import { connect } from "node:http2";
import { createInterface } from "node:readline";

/**
 * @typedef {object} Request
 * @property {string} id
 * @property {import("node:http2").OutgoingHttpHeaders} [headers]
 * @property {string} [body]
 * @property {"unfinished" | "unread" | "cancel"} [mode]
 */

const [origin = "", tlsOptions = "{}"] = process.argv.slice(2);
const session = connect(origin, JSON.parse(tlsOptions));
/** @type {Map<string, import("node:http2").ClientHttp2Stream>} */
const streams = new Map();

session.on("remoteSettings", (settings) => console.log("settings", JSON.stringify(settings)));
session.on("goaway", () => console.log("goaway"));
session.on("error", (error) => console.error(error.message));
session.socket.on("end", () => console.log("disconnected"));
session.on("close", () => console.log("disconnected"));

for await (const line of createInterface({ input: process.stdin })) {
  sendRequest(JSON.parse(line));
}
session.destroy();

/** @param {Request} request */
function sendRequest({ id, headers, body, mode }) {
  if (mode === "cancel") {
    streams.get(id)?.destroy();
    return;
  }
  const stream = session.request(headers, { endStream: body === undefined });
  streams.set(id, stream);
  stream.on("error", (error) => console.log(`response ${id} error ${error.message}`));
  stream.on("response", (responseHeaders) => {
    if (mode !== "unread") {
      let text = "";
      stream.setEncoding("utf8");
      stream.on("data", (chunk) => {
        text += chunk;
      });
      stream.on("end", () => {
        console.log(`response ${id} ${responseHeaders[":status"]} ${text.replaceAll("\n", " ")}`);
      });
    }
  });
  if (body !== undefined && mode === "unfinished") {
    stream.write(body);
  } else if (body !== undefined) {
    stream.end(body);
  }
}
