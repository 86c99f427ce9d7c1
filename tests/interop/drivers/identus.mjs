// An edge agent of the Identus SDK. The app supplies only the store.
import { EventEmitter, once } from "node:events";
import SDK from "@hyperledger/identus-sdk";
import { BASIC_MESSAGE, serve } from "./serve.mjs";

const { Agent, Apollo, Domain, ListenerKey, Pluto } = SDK;
const PICKUP = "https://didcomm.org/messagepickup/3.0/";

function matches(row, selector) {
  return Object.entries(selector).every(([field, wanted]) => {
    if (field === "$or") return wanted.some((part) => matches(row, part));
    if (field === "$and") return wanted.every((part) => matches(row, part));
    return row[field] === wanted;
  });
}

function memoryStore() {
  const rows = [];
  return {
    insert: async (table, row) => void rows.push({ table, row }),
    query: async (table, { selector = {} } = {}) =>
      rows.filter((entry) => entry.table === table && matches(entry.row, selector)).map((entry) => entry.row),
  };
}

class Identus {
  #store = memoryStore();
  #opened = new EventEmitter();
  #underWay = new Set();
  #letters = [];
  #batches = [];
  #problems = [];
  #readErrors = [];

  /** Starts an agent on this wallet's store, as the app does each time it is launched. */
  async #launch(experiments) {
    const pluto = new Pluto(this.#store, new Apollo());
    // The default resolver of did:prism is a public host. No test resolves one.
    const options = { experiments, resolverEndpoint: this.url };
    this.agent = Agent.initialize({ pluto, mediatorDID: this.mediator, options });
    this.agent.addListener(ListenerKey.MESSAGE, (messages) => {
      for (const { piuri, body } of messages) {
        if (piuri === BASIC_MESSAGE) this.#letters.push(body.content);
        else this.#problems.push(body.code);
      }
    });
    this.#observe(this.agent.mercury);
    await Promise.all([once(this.#opened, PICKUP + "status"), this.agent.start()]);
  }

  #observe(mercury) {
    const send = mercury.sendMessageParseMessage.bind(mercury);
    mercury.sendMessageParseMessage = (message) => {
      const request = send(message).finally(() => this.#underWay.delete(request));
      this.#underWay.add(request);
      return request;
    };
    const unpack = mercury.unpackMessage.bind(mercury);
    mercury.unpackMessage = async (packed) => {
      const message = await unpack(packed).catch((error) => {
        this.#readErrors.push(String(error));
        throw error;
      });
      if (message.piuri === PICKUP + "delivery") this.#batches.push(message.attachments.map(({ id }) => id));
      this.#opened.emit(message.piuri);
      return message;
    };
  }

  #request(name, body) {
    const { hostDID, mediatorDID } = this.agent.connections.mediator.asMediator();
    return new Domain.Message(body, undefined, PICKUP + name, hostDID, mediatorDID);
  }

  async enrol({ mediator, url }) {
    Object.assign(this, { mediator, url });
    await this.#launch({});
    this.agent.stopFetchingMessages();
    this.did = await this.agent.createNewPeerDID();
    return this.did.toString();
  }

  async routing_dids() {
    return (await this.agent.pluto.getAllMediators()).map(({ routingDID }) => routingDID.toString());
  }

  async send({ to, content }) {
    await this.agent.send(new Domain.Message({ content }, undefined, BASIC_MESSAGE, this.did, Domain.DID.from(to)));
  }

  /** One turn of the SDK's polling loop. */
  async pickup() {
    await this.agent.send(this.#request("delivery-request", { limit: 10 }));
  }

  async poll({ period_ms }) {
    await this.agent.startFetchingMessages(period_ms);
  }

  async listen() {
    await this.agent.stop();
    await this.#launch({ liveMode: true });
  }

  async queued() {
    return (await this.agent.mercury.sendMessageParseMessage(this.#request("status-request", {}))).body.message_count;
  }

  letters = () => this.#letters;
  batches = () => this.#batches;
  read_errors = () => this.#readErrors;
  problems = () => this.#problems;

  async close() {
    await this.agent?.stop();
    while (this.#underWay.size) await Promise.allSettled(this.#underWay);
  }
}

await serve(Identus);
