// did:peer:2 and did:peer:4 for didcomm-node, which leaves DID methods to the app.
import { ECDH, createHash, generateKeyPairSync } from "node:crypto";
import { base58btc } from "multiformats/bases/base58";

const CURVES = {
  Ed25519: { codec: "ed01", generate: ["ed25519", {}] },
  X25519: { codec: "ec01", generate: ["x25519", {}] },
  "P-256": { codec: "8024", generate: ["ec", { namedCurve: "prime256v1" }] },
  "P-384": { codec: "8124", generate: ["ec", { namedCurve: "secp384r1" }] },
};
const JSON_CODEC = "8004";
const SHA256_CODEC = "1220";

const multibase = (codec, bytes) => base58btc.encode(Buffer.concat([Buffer.from(codec, "hex"), bytes]));
const bytesOf = (base64url) => Buffer.from(base64url, "base64url");

function newKey(crv) {
  const [type, options] = CURVES[crv].generate;
  return generateKeyPairSync(type, { ...options, privateKeyEncoding: { format: "jwk" } }).privateKey;
}

function toMultikey({ crv, x, y }) {
  const sign = y ? [2 + (bytesOf(y).at(-1) & 1)] : [];
  return multibase(CURVES[crv].codec, Buffer.from([...sign, ...bytesOf(x)]));
}

function toJwk(multikey) {
  const bytes = Buffer.from(base58btc.decode(multikey));
  const [crv, { generate }] = Object.entries(CURVES).find(([, { codec }]) => codec === bytes.toString("hex", 0, 2));
  const { namedCurve } = generate[1];
  if (!namedCurve) return { kty: "OKP", crv, x: bytes.toString("base64url", 2) };
  const point = ECDH.convertKey(bytes.subarray(2), namedCurve).subarray(1);
  const half = point.length / 2;
  return { kty: "EC", crv, x: point.toString("base64url", 0, half), y: point.toString("base64url", half) };
}

function withSecrets(did, keys) {
  const secrets = keys.map((privateKeyJwk, i) => ({ id: `${did}#key-${i + 1}`, type: "JsonWebKey2020", privateKeyJwk }));
  return { did, secrets };
}

/** A did:peer:2 whose keys all lie on one NIST curve, or on Curve25519. */
export function newPeer2(uri, curve) {
  const keys = [newKey(curve), newKey(curve === "X25519" ? "Ed25519" : curve)];
  const service = Buffer.from(JSON.stringify({ t: "dm", s: { uri, a: ["didcomm/v2"] } })).toString("base64url");
  return withSecrets(`did:peer:2.E${toMultikey(keys[0])}.V${toMultikey(keys[1])}.S${service}`, keys);
}

/** A long-form did:peer:4 with relative ids, the signing key first. */
export function newPeer4(uri) {
  const keys = [newKey("Ed25519"), newKey("X25519")];
  const document = {
    verificationMethod: keys.map((key, i) => ({ id: `#key-${i + 1}`, type: "Multikey", publicKeyMultibase: toMultikey(key) })),
    authentication: ["#key-1"],
    keyAgreement: ["#key-2"],
    service: [{ id: "#service", type: "DIDCommMessaging", serviceEndpoint: { uri, accept: ["didcomm/v2"] } }],
  };
  const encoded = multibase(JSON_CODEC, Buffer.from(JSON.stringify(document)));
  const hash = multibase(SHA256_CODEC, createHash("sha256").update(encoded).digest());
  return withSecrets(`did:peer:4${hash}:${encoded}`, keys);
}

function decodePeer2(did) {
  const document = { verificationMethod: [], authentication: [], keyAgreement: [], service: [] };
  for (const segment of did.split(".").slice(1)) {
    const [purpose, value] = [segment[0], segment.slice(1)];
    if (purpose === "S") {
      for (const { s } of [JSON.parse(bytesOf(value))].flat())
        document.service.push({ id: `#service-${document.service.length}`, serviceEndpoint: s });
    } else {
      const id = `#key-${document.verificationMethod.length + 1}`;
      document.verificationMethod.push({ id, publicKeyMultibase: value });
      document[purpose === "E" ? "keyAgreement" : "authentication"].push(id);
    }
  }
  return document;
}

const decodePeer4 = (did) => JSON.parse(Buffer.from(base58btc.decode(did.split(":")[3])).subarray(2));

export const decode = (did) => (did.startsWith("did:peer:4") ? decodePeer4(did) : decodePeer2(did));

const asJwk = ({ publicKeyMultibase }) => ({ type: "JsonWebKey2020", publicKeyJwk: toJwk(publicKeyMultibase) });

/** A document in the one shape that didcomm-node reads. `describeKey` gives a method's type and key material. */
export function forLibrary(did, document, describeKey = asJwk) {
  const absolute = (id) => (id.startsWith("#") ? did + id : id);
  return {
    id: did,
    authentication: document.authentication.map(absolute),
    keyAgreement: document.keyAgreement.map(absolute),
    verificationMethod: document.verificationMethod.map((method) => ({
      id: absolute(method.id),
      controller: did,
      ...describeKey(method),
    })),
    service: document.service.map(({ id, serviceEndpoint: { uri } }) => ({
      id,
      type: "DIDCommMessaging",
      serviceEndpoint: { uri, accept: ["didcomm/v2"], routingKeys: [] },
    })),
  };
}
