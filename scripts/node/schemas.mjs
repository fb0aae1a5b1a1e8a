// Prints the JSON schemas that Zod 4 and Zod 3 write for many types, by name.
import { stdout } from "node:process";
import { z as z4 } from "zod";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

function types(z) {
  const point = z.object({ x: z.number(), y: z.number() });
  const tree = z.object({ name: z.string(), children: z.lazy(() => z.array(tree).max(1)).optional() });
  const json = z.lazy(() => z.union([z.string(), z.number(), z.null(), z.array(json), z.record(z.string(), json)]));
  const shapes = [z.object({ kind: z.literal("dot") }), z.object({ kind: z.literal("box"), side: z.number().positive() })];
  const formats = ["email", "url", "uuid", "cuid2", "ulid", "nanoid", "base64", "datetime", "date", "time", "duration"];
  return {
    ...Object.fromEntries(formats.map((format) => [format, z.string()[format]()])),
    length: z.string().min(2).max(9),
    slug: z.string().regex(/^[a-z0-9]+(?:-[a-z0-9]+)*$/),
    password: z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/),
    word: z.string().regex(/\bcat\b/),
    affixes: z.string().startsWith("a/").endsWith(".txt"),
    integer: z.number().int(),
    port: z.number().int().min(1).max(65535).default(80),
    share: z.number().gt(0).lte(1),
    cents: z.number().multipleOf(0.01),
    choice: z.enum(["low", "high", 'a "b"']),
    literals: z.union([z.literal(1), z.literal("one"), z.literal(true)]),
    nullish: z.string().nullish(),
    anything: z.any(),
    never: z.never().optional(),
    list: z.array(point).min(1).max(3),
    tuple: z.tuple([z.string(), z.number()]),
    rest: z.tuple([z.boolean()]).rest(z.number()),
    record: z.record(z.string(), z.number()),
    keyed: z.record(z.enum(["a", "b"]), z.boolean()),
    prefixed: z.record(z.string().regex(/^x-/), z.string()),
    reused: z.object({ from: point, to: point }),
    partial: point.partial(),
    open: point.passthrough(),
    catchall: point.catchall(z.boolean()),
    both: z.intersection(point, z.object({ label: z.string() })),
    union: z.union([z.string(), z.array(z.string()), point]),
    tagged: z.discriminatedUnion("kind", shapes),
    tree,
    json,
  };
}

const writers = [
  ["zod", z4, (type) => z4.toJSONSchema(type, { reused: "ref" })],
  ["zod draft 7", z4, (type) => z4.toJSONSchema(type, { target: "draft-7", io: "input" })],
  ["zod 3", z3, (type) => zodToJsonSchema(type)],
];
const schemas = writers.flatMap(([library, z, write]) =>
  Object.entries(types(z)).map(([name, value]) => [
    `${library}: ${name}`,
    write(z.object({ value, note: z.string().describe("Why").optional() })),
  ]),
);
stdout.write(JSON.stringify(Object.fromEntries(schemas)));
